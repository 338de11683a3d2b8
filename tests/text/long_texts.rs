//! Long texts are encoded a window at a time.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ggml_torch::text::{Chat, Tokenizer};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::support::{ASCII, LLAMA3, Spec, UNICODE, texts, to_bytes};

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (now, most) = HELD.get();
        HELD.set((now + layout.size() as isize, most.max(now + layout.size() as isize)));
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (now, most) = HELD.get();
        HELD.set((now - layout.size() as isize, most));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn specs() -> [Spec; 4] {
    let first = json!({"type": "Metaspace", "replacement": "\u{2581}", "prepend_scheme": "first", "split": false});
    let mut swallowing =
        Spec::byte_level(LLAMA3).with("pre_tokenizer", to_bytes(true)).added(&["</s>"], true);
    swallowing.0["pre_tokenizer"]["add_prefix_space"] = true.into();
    for side in ["lstrip", "rstrip"] {
        swallowing.0["added_tokens"][0][side] = true.into();
    }
    [
        Spec::byte_level(LLAMA3).added(&["</s>"], true).with("normalizer", json!({"type": "NFC"})),
        swallowing,
        Spec::pieces(true),
        Spec::pieces(true).with("normalizer", Value::Null).with("pre_tokenizer", first),
    ]
}

#[test]
fn the_ids_are_those_of_the_whole_text() {
    let mut rng = rand_pcg::Pcg64::seed_from_u64(3);
    let short = texts(&[ASCII, UNICODE, &["</s>", "\u{301}"]].concat(), 500);
    let periods = [" ", "\n ", "3", "=", "=.", "a.", "he", "</s>", "e\u{301}", "3,", "歪"];
    for spec in specs() {
        let (mut text, tokenizer) =
            (String::new(), Tokenizer::open(spec.folder(&json!({}))).unwrap());
        // Runs longer than the windows' overlap, and than a window, lie across the cuts.
        for period in periods {
            let count = [rng.random_range(600..9000), 40_000][rng.random_range(0..4) / 3];
            text += &period.repeat(count);
            text.extend((0..rng.random_range(0..1200)).map(|_| &**short.choose(&mut rng).unwrap()));
        }
        let whole: tokenizers::Tokenizer = spec.0.to_string().parse().unwrap();
        assert!(
            tokenizer.encode(&text, true).unwrap()
                == whole.encode_fast(&*text, true).unwrap().get_ids()
        );
    }
}

#[test]
fn memory_is_a_few_bytes_for_each_byte_and_a_message_stays_text() {
    let text = "Hello, the 4567 </s> (a).\n".repeat(40_000);
    for spec in specs().into_iter().step_by(2) {
        let folder = spec.folder(&json!({"chat_template": "{{ messages[0].content }}"}));
        let tokenizer = Tokenizer::open(folder).unwrap();
        HELD.set((0, 0));
        let ids = tokenizer.encode_chat(Chat::new().push("user", &text)).unwrap();
        let per_byte = HELD.get().1 as usize / text.len();
        assert!(per_byte < 25, "{per_byte} bytes for each byte");
        assert!(!ids.contains(&spec.id("</s>")));
    }
}
