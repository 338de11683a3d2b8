use ggml_torch::Error;
use ggml_torch::model::{GenerateOptions, Sampling, StopReason};

use crate::{KINDS, LLAMA, alone, complete, exact, exactly, open, random_tokens};

fn prompts() -> [Vec<u32>; 5] {
    [4, 1, 30, 11, 17].map(|length| random_tokens(length as u64, length))
}

#[test]
fn each_row_equals_its_own_single_run() {
    let random = Sampling::random().repeat_penalty(1.3).seed(4);
    for model in KINDS.map(open) {
        for options in [exactly(14), exactly(14).sampling(random.clone())] {
            let batch = exact(&model).generate_batch(&prompts(), &options).unwrap();
            for (done, prompt) in batch.iter().zip(prompts()) {
                assert_eq!(done.tokens, alone(&model, &prompt, &options));
            }
        }
    }
}

#[test]
fn rows_end_at_different_times_and_for_different_reasons() {
    let mut model = open(LLAMA);
    model.set_end_tokens([alone(&model, &prompts()[1], &exactly(3))[2]]);
    let (session, options) =
        (exact(&model).with_capacity(34), GenerateOptions::new().max_tokens(9));
    let batch = session.generate_batch(&prompts(), &options).unwrap();
    for (done, prompt) in batch.iter().zip(prompts()) {
        let single = complete(&mut session.clone(), &prompt, &options);
        assert_eq!((&done.tokens, done.stop), (&single.tokens, single.stop));
    }
    for reason in [StopReason::EndToken, StopReason::ContextFull, StopReason::MaxTokens] {
        assert!(batch.iter().any(|done| done.stop == reason), "{reason:?}");
    }
}

#[test]
fn rows_reuse_the_prefix_that_the_session_holds() {
    let (model, prefix) = (open(LLAMA), random_tokens(9, 10));
    let mut session = exact(&model);
    session.prefill(&prefix).unwrap();
    let prompts = prompts().map(|rest| [prefix.clone(), rest].concat());
    for (done, prompt) in
        session.generate_batch(&prompts, &exactly(5)).unwrap().iter().zip(&prompts)
    {
        assert_eq!((&done.tokens, done.reused_tokens), (&alone(&model, prompt, &exactly(5)), 10));
    }
}

#[test]
fn empty_batches_are_fine_and_bad_rows_are_errors() {
    let model = open(LLAMA);
    let session = exact(&model);
    assert!(session.generate_batch(&[[1]; 0], &exactly(1)).unwrap().is_empty());
    assert!(session.generate_batch(&[[1]; 2], &exactly(0)).unwrap()[1].tokens.is_empty());
    let refused = session.generate_batch(&[[1], [u32::MAX]], &exactly(1));
    assert!(matches!(refused, Err(Error::UnknownToken { .. })));
}
