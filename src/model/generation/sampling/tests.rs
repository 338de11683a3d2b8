use super::*;

fn unfiltered() -> Sampling {
    Sampling::random().temperature(1.0).top_k(0).top_p(1.0).min_p(0.0).seed(7)
}

fn frequencies(settings: &Sampling, probabilities: &[f32]) -> Vec<f64> {
    const DRAWS: u32 = 20_000;
    let logits: Vec<f32> = probabilities.iter().map(|p| p.ln()).collect();
    let mut sampler = Sampler::new(settings).unwrap();
    let mut shares = vec![0.0; logits.len()];
    for _ in 0..DRAWS {
        shares[sampler.sample(&[], &logits).unwrap() as usize] += 1.0 / f64::from(DRAWS);
    }
    shares
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let cases = [
        (unfiltered(), [0.1, 0.2, 0.3, 0.4]),
        (unfiltered().temperature(0.5), [1.0, 4.0, 9.0, 16.0]),
        (unfiltered().top_k(2), [0.0, 0.0, 0.3, 0.4]),
        (unfiltered().top_p(0.8), [0.0, 0.2, 0.3, 0.4]),
        (unfiltered().top_p(0.0), [0.0, 0.0, 0.0, 1.0]),
        (unfiltered().min_p(0.6), [0.0, 0.0, 0.3, 0.4]),
        (unfiltered().min_p(1.0), [0.0, 0.0, 0.0, 1.0]),
        // Top-p sees what top-k left (4/7 and 3/7), and neither sees the temperature.
        (unfiltered().top_k(2).top_p(0.55), [0.0, 0.0, 0.0, 1.0]),
        (unfiltered().top_p(0.45).temperature(0.5), [0.0, 0.0, 9.0, 16.0]),
        (unfiltered().temperature(1e-30), [0.0, 0.0, 0.0, 1.0]),
    ];
    for (settings, weights) in cases {
        let total: f64 = weights.iter().sum();
        for (got, weight) in frequencies(&settings, &[0.1, 0.2, 0.3, 0.4]).into_iter().zip(weights)
        {
            let tolerance = if weight == 0.0 { 0.0 } else { 0.015 };
            assert!(
                (got - weight / total).abs() <= tolerance,
                "{got} for {weight} in {settings:?}"
            );
        }
    }
}

#[test]
fn the_shortlist_is_that_of_filtering_step_by_step() {
    let mut rng = Pcg64::seed_from_u64(3);
    for _ in 0..300 {
        let logits: Vec<f32> = (0..200).map(|_| rng.random_range(-6.0..6.0)).collect();
        let top_k = [0, 0, 5, 60, 500][rng.random_range(0..5)];
        let (top_p, min_p) = (rng.random::<f32>(), rng.random::<f32>().powi(6));

        let mut naive: Vec<Scored> = (0..).zip(logits.iter().copied()).collect();
        naive.sort_by(|a, b| b.1.total_cmp(&a.1));
        naive.truncate(if top_k == 0 { usize::MAX } else { top_k });
        let mass = |some: &[Scored]| some.iter().map(|s| f64::from(s.1).exp()).sum::<f64>();
        let enough = (1..).find(|&n| mass(&naive[..n]) >= f64::from(top_p) * mass(&naive));
        naive.truncate(enough.unwrap());
        let max = naive[0].1;
        naive.retain(|s| (s.1 - max).exp() >= min_p);

        let settings = unfiltered().top_k(top_k).top_p(top_p).min_p(min_p);
        assert_eq!(settings.shortlist(&logits, max), naive);
    }
}

#[test]
fn penalties_count_the_latest_tokens() {
    let settings = Sampling::greedy().repeat_penalty(2.0).repeat_last_n(3);
    let settings = settings.frequency_penalty(0.25).presence_penalty(1.0);
    let adjusted = settings.adjusted(&[3, 0, 1, 0], &[4.0, -1.0, 5.0, 6.0]);
    assert_eq!(*adjusted, [0.5, -3.25, 5.0, 6.0]);
}

#[test]
fn a_processor_sees_the_tokens_and_can_forbid_one() {
    let not_the_last = |tokens: &[u32], logits: &mut [f32]| {
        logits[tokens[tokens.len() - 1] as usize] = f32::NEG_INFINITY;
    };
    for settings in [Sampling::greedy(), unfiltered(), unfiltered().mirostat(1)] {
        let mut sampler = Sampler::new(&settings.processor(not_the_last)).unwrap();
        assert!((0..50).all(|_| sampler.sample(&[0, 1], &[0.0, 9.0]).unwrap() == 0));
    }
}

#[test]
fn mirostat_holds_the_surprise_at_its_target() {
    let logits: Vec<f32> = (1..=1000).map(|rank| -1.1 * (rank as f32).ln()).collect();
    for version in [1, 2] {
        let entropy_at = |tau: f32| {
            let mut sampler =
                Sampler::new(&unfiltered().mirostat(version).mirostat_tau(tau)).unwrap();
            let mut counts = vec![0.0_f64; logits.len()];
            (0..2000).for_each(|_| counts[sampler.sample(&[], &logits).unwrap() as usize] += 1.0);
            let shares = counts.iter().filter(|&&n| n > 0.0).map(|n| n / 2000.0);
            shares.map(|share| -share * share.log2()).sum::<f64>()
        };
        for tau in [2.0, 4.0] {
            let entropy = entropy_at(tau);
            assert!(
                (entropy - f64::from(tau)).abs() < 0.3,
                "version {version}: {entropy} for {tau}"
            );
        }
    }
}

#[test]
fn a_seed_repeats_the_draws() {
    let draws = |settings: Sampling| {
        let mut sampler = Sampler::new(&settings).unwrap();
        (0..64).map(|_| sampler.sample(&[], &[0.0; 30]).unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(draws(Sampling::random().seed(1)), draws(Sampling::random().seed(1)));
    assert_ne!(draws(Sampling::random().seed(1)), draws(Sampling::random().seed(2)));
    assert_ne!(draws(Sampling::random()), draws(Sampling::random()));
}

#[test]
fn unusable_settings_are_named() {
    let cases = [
        (unfiltered().temperature(f32::NAN), "temperature"),
        (unfiltered().top_p(95.0), "top-p"),
        (unfiltered().min_p(-0.1), "min-p"),
        (unfiltered().repeat_penalty(0.0), "repeat penalty"),
        (unfiltered().mirostat(3), "version"),
    ];
    for (settings, name) in cases {
        assert!(Sampler::new(&settings).err().unwrap().to_string().contains(name));
    }
}
