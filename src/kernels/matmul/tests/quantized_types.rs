//! Products with quantized weights.

use super::*;

#[test]
fn quantized_weights_match_dequantized_f64_arithmetic() {
    let dtypes = quantized();
    for (seed, &dtype) in (0..300).zip(dtypes.iter().cycle()) {
        let case = Case::random(seed, dtype, &dtypes);
        case.check(1 + seed as usize % 5, 3e-6, &format!("seed {seed}"));
    }
}

#[test]
fn tokens_that_outgrow_the_cache_meet_wide_panels_and_narrow_ones() {
    let rng = &mut rng(11);
    for (round, dtype) in quantized().into_iter().enumerate() {
        let (tokens, columns) = (171 + round % 4, [33, 48, 70, 96, 115, 139][round % 6]);
        let mut x = Operand::random(rng, DType::F32, &[1, tokens, 768], true);
        make_exact_in_bytes(&mut x, &[dtype]);
        let w = Operand::random(rng, dtype, &[1, columns, 768], true);
        Case::plain(x, w).check(1, 3e-6, &format!("{tokens} tokens by {columns} of {dtype}"));
    }
}

#[test]
fn one_token_matches_dequantized_f64_arithmetic_at_any_depth() {
    let (rng, all) = (&mut rng(5), quantized());
    for round in 0..200 {
        let dtypes = [all[round % all.len()], *all.choose(rng).unwrap()];
        let block = dtypes[0].block_size().max(dtypes[1].block_size());
        let (depth, columns) =
            (block * rng.random_range(1..=768 / block), rng.random_range(1..[700, 70][round % 2]));
        let mut x = Operand::random(rng, DType::F32, &[1, 1, depth], true);
        make_exact_in_bytes(&mut x, &dtypes);
        let [first, second] =
            dtypes.map(|dtype| Operand::random(rng, dtype, &[1, columns, depth], true));
        let mut case = Case { gated: rng.random(), ..Case::plain(x, first) };
        case.weights.push((second, None));
        case.check(1 + round % 5, 3e-6, &format!("round {round}"));
    }
}

/// Blocks as Python's `gguf` package decodes them. It lacks two types, for which ggml stands in.
fn reference_blocks(dtype: DType) -> Vec<Block> {
    if matches!(dtype, DType::Q1_0 | DType::Q2_0) {
        return (0..16).map(|seed| Block::random(&mut rng(seed), dtype)).collect();
    }
    let file = std::fs::read("tests/data/kernels/blocks.safetensors").unwrap();
    let (file, name) = (safetensors::SafeTensors::deserialize(&file).unwrap(), dtype.to_string());
    let [bytes, values] = [name.clone(), name + ".values"].map(|key| file.tensor(&key).unwrap());
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(values.data());
    let blocks = bytes.data().chunks(dtype.type_size()).zip(values.chunks(dtype.block_size()));
    blocks.map(|(bytes, values)| Block { bytes: bytes.into(), values: values.into() }).collect()
}

#[test]
fn every_type_matches_the_gguf_package_on_every_remainder() {
    let rng = &mut rng(8);
    for dtype in quantized() {
        let (pool, block) = (reference_blocks(dtype), dtype.block_size());
        for tokens in (1..=35).chain([GROUP_TOKENS + 1]) {
            // With the tokens go every remainder of a panel's columns, and of a chunk's blocks.
            let (columns, depth) = (40 - tokens % 37, block * (1 + tokens % (512 / block)));
            let mut x = dense(DType::F32, [1, tokens, depth], |_| rng.random_range(-1.0..1.0));
            make_exact_in_bytes(&mut x, &[dtype]);
            let layout = Layout::dense(&[1, columns, depth]);
            let w = Operand::of_blocks(dtype, layout, |_| pool.choose(rng).unwrap());
            let label = format!("{tokens} tokens of {depth} by {columns} of {dtype}");
            Case::plain(x, w).check(1 + tokens % 3, 3e-6, &label);
        }
    }
}

#[test]
fn every_entry_of_a_codebook_is_read() {
    let rng = &mut rng(9);
    for dtype in quantized().into_iter().filter(|dtype| !dtype.is_writable()) {
        // That draws each of 2,048 entries 16 times.
        let blocks = Vec::from_iter((0..1024).map(|_| Block::random(rng, dtype)));
        let w = Operand::of_blocks(dtype, Layout::dense(&[1, 1024, 256]), |at| &blocks[at]);
        let mut x = dense(DType::F32, [1, 2, 256], |_| rng.random_range(-1.0..1.0));
        make_exact_in_bytes(&mut x, &[dtype]);
        Case::plain(x, w).check(2, 3e-6, &dtype.to_string());
    }
}

#[test]
fn rounding_activations_costs_little() {
    let rng = &mut rng(0);
    for dtype in quantized() {
        let x = dense(DType::F32, [1, 20, 512], |_| rng.random_range(-3.0..3.0));
        // Fewer errors cancel where most weights are 0, or where one random block outweighs the rest.
        let tolerance = if PRECISE.contains(&dtype) { 1.5e-3 } else { 3e-3 };
        let w = Operand::random(rng, dtype, &[1, 40, 512], true);
        Case::plain(x, w).check(2, tolerance, &dtype.to_string());
    }
}

#[test]
fn a_block_keeps_its_precision_beside_blocks_of_any_size() {
    let rng = &mut rng(6);
    for (round, dtype) in PRECISE.into_iter().cycle().take(24).enumerate() {
        // Each column of the weights reads one block, so its error is that block's own.
        let whole = 10f32.powi(rng.random_range(-20..20));
        let sizes: Vec<f32> = (0..20 * 8).map(|_| whole * 1e6f32.powf(rng.random())).collect();
        let x = dense(DType::F32, [1, 20, 256], |at| sizes[at / 32] * rng.random_range(-1.0..1.0));
        let w = dense(dtype, [1, 8, 256], |at| f32::from(at / 256 == at % 256 / 32));
        let case = Case::plain(x, w);
        let expected = case.expected();
        for_each_simd!(|simd| {
            let out = case.run(simd, 1, sizes.len()).unwrap();
            for ((got, (want, _)), size) in out.into_iter().zip(&expected).zip(&sizes) {
                let error = (f64::from(got) - want).abs() / f64::from(*size);
                // 32 values, each within half a step that is at most twice the finest.
                assert!(error <= 32.0 / 127.0, "round {round}: {got}, not {want}");
            }
        });
    }
}

#[test]
fn an_outlier_does_not_drown_its_block_in_a_large_product() {
    let rng = &mut rng(4);
    for (round, dtype) in PRECISE.into_iter().enumerate() {
        // Bytes alone would round the rest of each outlier's block to 0, which is an error of 12%.
        let is_outlier = |at: usize| at % 256 == 32 * round + 5;
        let x = dense(DType::F32, [1, 23, 512], |at| match is_outlier(at) && at / 512 % 3 > 0 {
            true => 1000.0,
            false => rng.random_range(0.5..1.0),
        });
        let w = dense(dtype, [1, 53, 512], |at| if is_outlier(at) { 0.0 } else { 1.0 });
        Case::plain(x, w).check(1 + round % 5, 3e-3, &dtype.to_string());
    }
}

#[test]
fn the_largest_bytes_do_not_overflow() {
    for dtype in quantized() {
        // Equal bytes give every weight the same code, and some of them the lowest or the highest.
        // The rest of a block is random, so that its scales are ordinary.
        let (rng, size) = (&mut rng(1), dtype.type_size());
        let mut blocks = Vec::new();
        for byte in [0x00, 0x7f, 0x80, 0x77, 0xff] {
            let mut bytes = Block::random(rng, dtype).bytes;
            let scales = match dtype {
                DType::MXFP4 => 0..1,
                DType::Q2_K => size - 4..size,
                DType::Q3_K | DType::Q6_K | DType::TQ1_0 | DType::TQ2_0 => size - 2..size,
                DType::IQ1_M => size - 8..size,
                DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K | DType::NVFP4 => 0..4,
                _ => 0..2,
            };
            (0..size).filter(|at| !scales.contains(at)).for_each(|at| bytes[at] = byte);
            blocks.push(Block::new(dtype, bytes));
        }
        for tokens in [1, 2, 18] {
            let x = dense(DType::F32, [1, tokens, 256], |at| [1.0, -1.0][at / 256 % 2]);
            let block = |at: usize| &blocks[at * dtype.block_size() / 256];
            let w = Operand::of_blocks(dtype, Layout::dense(&[1, blocks.len(), 256]), block);
            Case::plain(x, w).check(1, 3e-6, &dtype.to_string());
        }
    }
}
