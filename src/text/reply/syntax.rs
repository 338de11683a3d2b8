//! The ways in which templates spell reasoning and tool calls.
//!
//! One description serves reading, writing and grammars. Reading ignores its white space.

/// The markers around reasoning.
#[derive(Debug)]
pub(super) struct ReasoningSyntax {
    pub open: &'static str,
    pub close: &'static str,
}

const REASONING: [ReasoningSyntax; 7] = [
    ReasoningSyntax { open: "<think>", close: "</think>" },
    ReasoningSyntax { open: "<|channel|>analysis<|message|>", close: HARMONY_END },
    ReasoningSyntax { open: "<|channel>thought", close: "<channel|>" },
    ReasoningSyntax { open: "[THINK]", close: "[/THINK]" },
    ReasoningSyntax { open: "<seed:think>", close: "</seed:think>" },
    ReasoningSyntax { open: "<|START_THINKING|>", close: "<|END_THINKING|>" },
    ReasoningSyntax { open: "Here are my reasoning steps:", close: "[BEGIN FINAL RESPONSE]" },
];

/// In gpt-oss's Harmony format a reply is several messages, each with a header.
pub(super) const HARMONY_START: &str = "<|start|>assistant";
pub(super) const HARMONY_CHANNEL: &str = "<|channel|>";
pub(super) const HARMONY_BODY: &str = "<|message|>";
pub(super) const HARMONY_END: &str = "<|end|>";
pub(super) const HARMONY_ANSWER: &str = "<|channel|>final<|message|>";
pub(super) const HARMONY_MARKERS: [&str; 2] = [HARMONY_START, "<|constrain|>"];

impl ReasoningSyntax {
    /// The one that a template spells. Many models use `<think>` though theirs does not.
    pub fn of(template: &str) -> &'static Self {
        let spelled = REASONING.iter().rev().find(|each| template.contains(each.open));
        spelled.unwrap_or(&REASONING[0])
    }

    pub fn is_harmony(&self) -> bool {
        self.close == HARMONY_END
    }
}

/// A block of calls: `open list[0] CALL (separator CALL)* list[1] close`, where a call is
/// `before_name NAME id after_name ARGUMENTS after`.
#[derive(Debug)]
pub(super) struct CallSyntax {
    /// A template that holds all of these uses this syntax.
    signs: &'static [&'static str],
    /// Empty where the calls are the whole reply.
    pub open: &'static str,
    /// Empty where the block ends with the reply.
    pub close: &'static str,
    pub list: [&'static str; 2],
    pub repeat: Repeat,
    pub before_name: &'static str,
    /// The marker before a call's id, and the id's pattern.
    pub id: Option<[&'static str; 2]>,
    pub after_name: &'static str,
    pub arguments: Arguments,
    pub after: &'static str,
}

/// How one call follows another.
#[derive(Clone, Copy, Debug)]
pub(super) enum Repeat {
    Never,
    /// In the same block, after this separator.
    Calls(&'static str),
    /// In a block of its own, after this separator.
    Blocks(&'static str),
}

#[derive(Debug)]
pub(super) enum Arguments {
    Json,
    /// The whole call is a JSON object, whose keys a model may write in any order.
    Field,
    Pairs(Pairs),
}

/// Arguments one by one: `before_key KEY value[0] VALUE value[1]`.
#[derive(Debug)]
pub(super) struct Pairs {
    pub before_key: &'static str,
    pub value: [&'static str; 2],
    /// In place of `value`, around a string that has no quotes and no escapes.
    pub text: Option<[&'static str; 2]>,
    pub separator: &'static str,
}

/// For templates that know no tools.
const BARE: CallSyntax = CallSyntax {
    signs: &[],
    open: "",
    close: "",
    list: ["", ""],
    repeat: Repeat::Calls("\n"),
    before_name: "{\"name\": \"",
    id: None,
    after_name: "\", \"arguments\": ",
    arguments: Arguments::Field,
    after: "}",
};

const JSON_LIST: CallSyntax = CallSyntax { list: ["[", "]"], repeat: Repeat::Calls(", "), ..BARE };

const NAMED: CallSyntax =
    CallSyntax { before_name: "", after_name: "", arguments: Arguments::Json, after: "", ..BARE };

const PYTHON: CallSyntax = CallSyntax {
    after_name: "(",
    arguments: Arguments::Pairs(Pairs {
        before_key: "",
        value: ["=", ""],
        text: None,
        separator: ", ",
    }),
    after: ")",
    ..NAMED
};

const TOOL_CALL_TAG: CallSyntax = CallSyntax {
    open: "<tool_call>",
    close: "</tool_call>",
    list: ["\n", "\n"],
    repeat: Repeat::Blocks("\n"),
    ..BARE
};

const XML: CallSyntax = CallSyntax {
    before_name: "<function=",
    after_name: ">\n",
    arguments: Arguments::Pairs(Pairs {
        before_key: "<parameter=",
        value: [">\n", "\n</parameter>\n"],
        text: Some([">\n", "\n</parameter>\n"]),
        separator: "",
    }),
    after: "</function>",
    ..TOOL_CALL_TAG
};

const DSML: CallSyntax = CallSyntax {
    list: ["\n", "\n"],
    before_name: "<｜DSML｜invoke name=\"",
    after_name: "\">\n",
    arguments: Arguments::Pairs(Pairs {
        before_key: "<｜DSML｜parameter name=\"",
        value: ["\" string=\"false\">", "</｜DSML｜parameter>\n"],
        text: Some(["\" string=\"true\">", "</｜DSML｜parameter>\n"]),
        separator: "",
    }),
    after: "</｜DSML｜invoke>",
    ..NAMED
};

const DEEPSEEK: CallSyntax = CallSyntax {
    signs: &["<｜tool▁calls▁begin｜>"],
    open: "<｜tool▁calls▁begin｜>",
    close: "<｜tool▁calls▁end｜>",
    repeat: Repeat::Calls(""),
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    after: "<｜tool▁call▁end｜>",
    ..NAMED
};

const MISTRAL: CallSyntax = CallSyntax {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    open: "[TOOL_CALLS]",
    repeat: Repeat::Calls("[TOOL_CALLS]"),
    after_name: "[ARGS]",
    ..NAMED
};

const GLM: CallSyntax = CallSyntax {
    signs: &["<arg_key>"],
    open: "<tool_call>",
    close: "</tool_call>",
    repeat: Repeat::Blocks(""),
    arguments: Arguments::Pairs(Pairs {
        before_key: "<arg_key>",
        value: ["</arg_key><arg_value>", "</arg_value>"],
        text: Some(["</arg_key><arg_value>", "</arg_value>"]),
        separator: "",
    }),
    ..NAMED
};

/// The first whose signs a template holds is its syntax.
const CALLS: &[CallSyntax] = &[
    // gpt-oss. Reading goes by the messages' headers instead.
    CallSyntax {
        signs: &[HARMONY_CHANNEL, HARMONY_BODY],
        open: "<|channel|>commentary to=functions.",
        repeat: Repeat::Never,
        after_name: " <|constrain|>json<|message|>",
        ..NAMED
    },
    // Gemma 4.
    CallSyntax {
        signs: &["<|tool_call>"],
        open: "<|tool_call>",
        close: "<tool_call|>",
        repeat: Repeat::Blocks(""),
        before_name: "call:",
        after_name: "{",
        arguments: Arguments::Pairs(Pairs {
            before_key: "",
            value: [":", ""],
            text: Some([":<|\"|>", "<|\"|>"]),
            separator: ",",
        }),
        after: "}",
        ..NAMED
    },
    // DeepSeek V3.2 and V4, then R1 and V3, then V3.1.
    CallSyntax {
        signs: &["｜DSML｜", "function_calls>"],
        open: "<｜DSML｜function_calls>",
        close: "</｜DSML｜function_calls>",
        ..DSML
    },
    CallSyntax {
        signs: &["｜DSML｜"],
        open: "<｜DSML｜tool_calls>",
        close: "</｜DSML｜tool_calls>",
        ..DSML
    },
    CallSyntax {
        signs: &["<｜tool▁calls▁begin｜>", "```json"],
        repeat: Repeat::Calls("\n"),
        before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name: "\n```json\n",
        after: "\n```<｜tool▁call▁end｜>",
        ..DEEPSEEK
    },
    DEEPSEEK,
    // Kimi K2.
    CallSyntax {
        signs: &["<|tool_calls_section_begin|>"],
        open: "<|tool_calls_section_begin|>",
        close: "<|tool_calls_section_end|>",
        repeat: Repeat::Calls(""),
        before_name: "<|tool_call_begin|>functions.",
        id: Some([":", "[0-9]{1,4}"]),
        after_name: "<|tool_call_argument_begin|>",
        after: "<|tool_call_end|>",
        ..NAMED
    },
    // Mistral, from the newest to Nemo.
    CallSyntax {
        signs: &["[TOOL_CALLS]", "[CALL_ID]"],
        id: Some(["[CALL_ID]", "[A-Za-z0-9]{9}"]),
        ..MISTRAL
    },
    MISTRAL,
    CallSyntax { signs: &["[TOOL_CALLS]"], open: "[TOOL_CALLS]", ..JSON_LIST },
    // GLM 4.5 and 4.6 break their lines, and later ones do not.
    CallSyntax {
        signs: &["</arg_key>\n<arg_value>"],
        repeat: Repeat::Blocks("\n"),
        after_name: "\n",
        arguments: Arguments::Pairs(Pairs {
            before_key: "<arg_key>",
            value: ["</arg_key>\n<arg_value>", "</arg_value>\n"],
            text: Some(["</arg_key>\n<arg_value>", "</arg_value>\n"]),
            separator: "",
        }),
        ..GLM
    },
    GLM,
    // Seed-OSS; then Qwen3.5, Qwen3-Coder and Nemotron 3.
    CallSyntax {
        signs: &["<seed:tool_call>"],
        open: "<seed:tool_call>",
        close: "</seed:tool_call>",
        ..XML
    },
    CallSyntax { signs: &["<tool_call>", "<function="], ..XML },
    // Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4.
    CallSyntax { signs: &["<tool_call>"], ..TOOL_CALL_TAG },
    // Nemotron Nano 2, Apriel, Phi-4-mini and Granite 3.
    CallSyntax { signs: &["<TOOLCALL>"], open: "<TOOLCALL>", close: "</TOOLCALL>", ..JSON_LIST },
    CallSyntax {
        signs: &["<tool_calls>"],
        open: "<tool_calls>",
        close: "</tool_calls>",
        ..JSON_LIST
    },
    CallSyntax {
        signs: &["<|/tool|>"],
        open: "<|tool_call|>",
        close: "<|/tool_call|>",
        ..JSON_LIST
    },
    CallSyntax { signs: &["<|tool_call|>"], open: "<|tool_call|>", ..JSON_LIST },
    // Command R7B.
    CallSyntax {
        signs: &["<|START_ACTION|>"],
        open: "<|START_ACTION|>",
        close: "<|END_ACTION|>",
        before_name: "{\"tool_name\": \"",
        after_name: "\", \"parameters\": ",
        ..JSON_LIST
    },
    // Apertus.
    CallSyntax {
        signs: &["<|tools_prefix|>"],
        open: "<|tools_prefix|>",
        close: "<|tools_suffix|>",
        before_name: "{\"",
        after_name: "\": ",
        arguments: Arguments::Json,
        ..JSON_LIST
    },
    // GigaChat 3.
    CallSyntax {
        signs: &["function call", "<|role_sep|>"],
        open: "function call<|role_sep|>",
        list: ["\n", ""],
        repeat: Repeat::Never,
        ..BARE
    },
    // LFM2 and OLMo 3.
    CallSyntax {
        signs: &["List of tools: "],
        open: "<|tool_call_start|>",
        close: "<|tool_call_end|>",
        list: ["[", "]"],
        repeat: Repeat::Calls(", "),
        ..PYTHON
    },
    CallSyntax {
        signs: &["<function_calls>"],
        open: "<function_calls>",
        close: "</function_calls>",
        ..PYTHON
    },
    // Llama 3.1 and later.
    CallSyntax {
        signs: &["<|start_header_id|>", "\"parameters\": "],
        repeat: Repeat::Never,
        after_name: "\", \"parameters\": ",
        ..BARE
    },
];

impl CallSyntax {
    pub fn of(template: &str) -> &'static Self {
        let is_spelled = |each: &&Self| each.signs.iter().all(|sign| template.contains(sign));
        CALLS.iter().find(is_spelled).unwrap_or(&BARE)
    }

    /// Every fixed text that may hold a control token.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let mut markers =
            vec![self.open, self.close, self.before_name, self.after_name, self.after];
        markers.extend(self.id.map(|[marker, _]| marker));
        if let Arguments::Pairs(pairs) = &self.arguments {
            markers.push(pairs.before_key);
            markers.extend(pairs.value.into_iter().chain(pairs.text.into_iter().flatten()));
        }
        markers.into_iter()
    }
}
