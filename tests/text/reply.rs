//! Replies: each format's template renders one, and the parser must give it back.

use ggml_torch::text::{Chat, Reply, ReplyFormat, Tokenizer};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use serde_json::{Value, json};

use crate::support::{LLAMA3, Spec, folder_with};

/// Markers that real vocabularies have as control tokens, and as other added tokens.
const CONTROL: &str = "<|end|> <|call|> <|return|> <|start|> <|channel|> <|message|> <|constrain|> \
    [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call> <tool_call|> <|\"|> <|channel> \
    <channel|> ｜DSML｜ <|tool_call_start|> <|tool_call_end|> <|tool_call|> <|im_end|> </s>";
const ADDED: &str = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> </arg_value>";

/// The assistant's turn in each format, given `m`, its `calls`, and the macro `raw`.
pub const TURNS: &[(&str, &str)] = &[
    (
        "hermes",
        r#"<think>{{ "\n" ~ m.thinking }}</think>{{ "\n\n" ~ m.content }}{% for c in calls %}
{{ "\n" }}<tool_call>{{ "\n" ~ c | tojson ~ "\n" }}</tool_call>{% endfor %}"#,
    ),
    (
        "xml",
        r#"<think>{{ m.thinking }}</think>{{ m.content }}{% for c in calls %}
{{ "\n" }}<tool_call>{{ "\n" }}<function={{ c.name }}>{% for k, v in c.arguments.items() %}
{{ "\n" }}<parameter={{ k }}>{{ "\n" ~ raw(v) ~ "\n" }}</parameter>{% endfor %}
{{ "\n" }}</function>{{ "\n" }}</tool_call>{% endfor %}"#,
    ),
    (
        "glm",
        r#"<think>{{ m.thinking }}</think>{{ m.content }}{% for c in calls %}<tool_call>{{ c.name }}
{%- for k, v in c.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ raw(v) }}</arg_value>
{%- endfor %}</tool_call>{% endfor %}"#,
    ),
    (
        "mistral",
        r#"[THINK]{{ m.thinking }}[/THINK]{{ m.content }}{% for c in calls %}
[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}"#,
    ),
    (
        "mistral with ids",
        r#"{% for c in calls %}
[TOOL_CALLS]{{ c.name }}[CALL_ID]abcdefgh{{ loop.index }}[ARGS]{{ c.arguments | tojson }}{% endfor %}"#,
    ),
    ("mistral nemo", "[TOOL_CALLS]{{ calls | tojson }}"),
    ("granite", "<|tool_call|>{{ calls | tojson }}"),
    ("nemotron", "{{ m.content }}<TOOLCALL>{{ calls | tojson }}</TOOLCALL>"),
    ("phi", "{# <|/tool|> #}<|tool_call|>{{ calls | tojson }}<|/tool_call|>"),
    (
        "llama",
        r#"{# <|start_header_id|> #}
{"name": "{{ calls[0].name }}", "parameters": {{ calls[0].arguments | tojson }}}"#,
    ),
    (
        "harmony",
        r#"<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant
{{- "" }}<|channel|>commentary to=functions.{{ calls[0].name }} <|constrain|>json<|message|>
{{- calls[0].arguments | tojson }}"#,
    ),
    (
        "gemma",
        r#"<|channel>thought{{ "\n" ~ m.thinking }}<channel|>{% for c in calls %}
<|tool_call>call:{{ c.name }}{{ "{" }}{% for k, v in c.arguments.items() %}{{ "," if loop.index0 }}{{ k }}:
{%- if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v | tojson }}{% endif %}{% endfor %}}<tool_call|>{% endfor %}"#,
    ),
    (
        "deepseek",
        r#"{{ m.content }}<｜tool▁calls▁begin｜>{% for c in calls %}<｜tool▁call▁begin｜>{{ c.name -}}
<｜tool▁sep｜>{{ c.arguments | tojson }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>"#,
    ),
    (
        "dsml",
        r#"{{ m.content }}<｜DSML｜function_calls>{% for c in calls %}
{{ "\n" }}<｜DSML｜invoke name="{{ c.name }}">{% for k, v in c.arguments.items() %}
{{ "\n" }}<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ raw(v) }}</｜DSML｜parameter>
{%- endfor %}{{ "\n" }}</｜DSML｜invoke>{% endfor %}{{ "\n" }}</｜DSML｜function_calls>"#,
    ),
    (
        "kimi",
        r#"{{ m.content }}<|tool_calls_section_begin|>{% for c in calls %}
<|tool_call_begin|>functions.{{ c.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>
{{- c.arguments | tojson }}<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>"#,
    ),
    (
        "lfm",
        r#"{# List of tools: #}<|tool_call_start|>[{% for c in calls %}{{ ", " if loop.index0 }}{{ c.name }}(
{%- for k, v in c.arguments.items() %}{{ ", " if loop.index0 }}{{ k }}={{ v | tojson }}{% endfor %})
{%- endfor %}]<|tool_call_end|>{{ m.content }}"#,
    ),
    (
        "olmo",
        r#"<function_calls>{% for c in calls %}{{ "\n" if loop.index0 }}{{ c.name }}(
{%- for k, v in c.arguments.items() %}{{ ", " if loop.index0 }}{{ k }}={{ v | tojson }}{% endfor %})
{%- endfor %}</function_calls>"#,
    ),
];

pub const PLAIN: &str =
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";

pub fn vocabulary() -> Tokenizer {
    let words = |list: &'static str| Vec::from_iter(list.split_whitespace());
    let spec = Spec::byte_level(LLAMA3).added(&words(CONTROL), true).added(&words(ADDED), false);
    let config = json!({"bos_token": "</s>", "eos_token": "</s>"}).to_string();
    let files = [("tokenizer.json", &*spec.0.to_string()), ("tokenizer_config.json", &config)];
    Tokenizer::open(folder_with(&files)).unwrap()
}

pub fn template(name: &str) -> String {
    let turn = TURNS.iter().find(|turn| turn.0 == name).unwrap().1;
    let around = r#"{% macro raw(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{{ tools | tojson }}{{ messages[0].content }}{% for m in messages[1:] %}
{% set calls = m.tool_calls | map(attribute="function") | list %}TURN{% endfor %}"#;
    around.replace("TURN", turn)
}

pub fn chat() -> Chat {
    let field = |kind: &str| json!({"type": kind, "description": "It."});
    let properties = json!({
        "code": field("string"), "count": field("integer"), "digits": field("string"),
        "exact": field("boolean"), "items": field("array"), "options": field("object"),
        "unit": {"type": "string", "description": "It.", "enum": ["°C", "true"]},
    });
    let tool = |name: &str, properties: Value, required: &[&str]| {
        let parameters = json!({"type": "object", "properties": properties, "required": required});
        json!({"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}})
    };
    let mut chat = Chat::new();
    let tools = [tool("run-it.now", properties, &["code"]), tool("wait", json!({}), &[])];
    chat.push("user", "QUESTION").set("tools", tools).unwrap();
    chat
}

fn calls() -> [(&'static str, Value); 2] {
    let arguments = json!({
        "code": " if a < b: {\"é\": ['\\n']}\n\n\tend </", "count": -3, "digits": "12", "exact": true,
        "items": [1.5, "x, y", [false]], "options": {"deep": {"k": "it's"}}, "unit": "true",
    });
    [("run-it.now", arguments), ("wait", json!({}))]
}

fn parts(reply: &Reply) -> (&str, &str, Vec<(&str, Value)>) {
    let calls = reply.tool_calls.iter();
    let calls = calls.map(|call| (&*call.name, serde_json::from_str(&call.arguments).unwrap()));
    (&reply.content, &reply.reasoning, calls.collect())
}

pub fn format(template: &str, chat: &Chat) -> ReplyFormat {
    ReplyFormat::new(&vocabulary().with_chat_template(template), chat).unwrap()
}

/// Parses `text` as a model's tokens would bring it, whole and in seeded pieces.
#[track_caller]
fn parse(format: &ReplyFormat, text: &str) -> Reply {
    let tokenizer = format.tokenizer();
    let text = tokenizer.decode(&tokenizer.encode(text, false).unwrap()).unwrap();
    let (whole, mut rng) = (format.parse(&text), Pcg64::seed_from_u64(1));
    for odds in [1.0, 0.5, 0.1, 0.03] {
        let (mut parser, mut reply) = (format.parser(), Reply::default());
        text.split_inclusive(|_| rng.random_bool(odds)).for_each(|x| reply.append(parser.push(x)));
        reply.append(parser.finish());
        assert_eq!(reply, whole, "in pieces: {text:?}");
    }
    whole
}

/// What the template writes after the prompt for a reply with these parts.
pub fn rendered(tokenizer: &Tokenizer, content: &str, calls: &[(&str, Value)]) -> Option<String> {
    let calls = calls.iter().map(|(name, arguments)| {
        json!({"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}})
    });
    let reply = json!({
        "role": "assistant", "content": content, "tool_calls": Value::from_iter(calls),
        "reasoning_content": "THOUGHT < 1", "thinking": "THOUGHT < 1",
    });
    let mut whole = chat();
    whole.set("messages", json!([{"role": "user", "content": "QUESTION"}, reply])).unwrap();
    let whole = tokenizer.render_chat(whole.set("add_generation_prompt", false).unwrap()).ok()?;
    let prompt = tokenizer.render_chat(&chat()).unwrap();
    let [whole, prompt] = [&whole, &prompt].map(|text| text.rsplit("QUESTION").next().unwrap());
    Some(whole.strip_prefix(prompt).unwrap_or_else(|| panic!("{whole:?} after {prompt:?}")).into())
}

/// That the parser finds in the rendering all that the template has put there.
#[track_caller]
fn assert_round_trip(name: &str, format: &ReplyFormat, text: &str) {
    let if_there = |part: &'static str| if text.contains(part) { part } else { "" };
    let calls = calls()[..if text.contains("wait") { 2 } else { 1 }].to_vec();
    let expected = (if_there("SAID <b>"), if_there("THOUGHT < 1"), calls);
    assert_eq!(parts(&parse(format, text)), expected, "{name}: {text:?}");
}

#[test]
fn every_format_gives_back_what_its_template_renders() {
    for (name, _) in TURNS {
        let format = format(&template(name), &chat());
        assert_round_trip(
            name,
            &format,
            &rendered(format.tokenizer(), "SAID <b>", &calls()).unwrap(),
        );
    }
}

#[test]
#[ignore = "reads the models' own templates from the folder in CHAT_TEMPLATES"]
fn published_templates_give_back_what_they_render() {
    let folder = std::path::PathBuf::from(std::env::var_os("CHAT_TEMPLATES").unwrap());
    // Each with what ends the turn, and the variable that makes the prompt agree with the turn.
    let published = [
        ("Apertus-8B-Instruct", "", ""),
        ("ByteDance-Seed-OSS", "<seed:eos>", ""),
        ("Cohere2MoE", "<|END_OF_TURN_TOKEN|>", ""),
        ("GLM-4.6", "", ""),
        ("GLM-4.7-Flash", "", ""),
        ("GLM-5.2", "", ""),
        ("Mistral-Small-3.2-24B-Instruct-2506", "</s>", ""),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<|im_end|>", ""),
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_end|>", ""),
        ("Qwen-Qwen3-0.6B", "<|im_end|>", ""),
        ("Qwen3.5-4B", "<|im_end|>", ""),
        ("Reka-Edge", "<sep>", ""),
        ("deepseek-ai-DeepSeek-V3.2", "<｜end▁of▁sentence｜>", "thinking"),
        ("deepseek-ai-DeepSeek-V4", "<｜end▁of▁sentence｜>", "thinking"),
        ("google-gemma-4-31B-it", "<|tool_response>", "enable_thinking"),
        ("meta-llama-Llama-3.2-3B-Instruct", "<|eot_id|>", ""),
        ("meta-llama-Llama-3.3-70B-Instruct", "<|eot_id|>", ""),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "</s>", ""),
        ("mistralai-Mistral-Nemo-Instruct-2407", "</s>", ""),
        ("openai-gpt-oss-120b", "<|call|>", ""),
        ("stepfun-ai-Step-3.5-Flash", "<|im_end|>", ""),
        ("unsloth-mistral-Devstral-Small-2507", "</s>", ""),
    ];
    for (name, end, flag) in published {
        let mut source = std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        if !flag.is_empty() {
            source = format!("{{% set {flag} = true %}}{source}");
        }
        let format = format(&source, &chat());
        // Some take only one call, or no content beside it.
        let tries = [("SAID <b>", 2), ("SAID <b>", 1), ("", 1)].into_iter();
        let mut texts =
            tries.filter_map(|(said, n)| rendered(format.tokenizer(), said, &calls()[..n]));
        let text = texts.next().unwrap_or_else(|| panic!("{name} renders no call"));
        let text = text.trim_start();
        assert_round_trip(
            name,
            &format,
            text.split(end).next().filter(|_| !end.is_empty()).unwrap_or(text),
        );
    }
}

#[test]
fn text_without_markers_is_content_to_the_byte() {
    let mut without_tools = Chat::new();
    without_tools.push("user", "Hello");
    for source in TURNS.iter().map(|turn| template(turn.0)).chain([PLAIN.into()]) {
        for format in [format(&source, &chat()), format(&source, &without_tools)] {
            for text in ["", " \n", "\n a <thin <tool_ca \n", "[1] {", r#"{"name": "Ann"} "#, "to"]
            {
                assert_eq!(parts(&parse(&format, text)), (text, "", vec![]), "{source}");
            }
        }
    }
}

#[test]
fn parts_stream_as_soon_as_they_are_certain() {
    let mut parser = format(&template("hermes"), &chat()).parser();
    assert_eq!(parser.push("<think>\nOne two </thi").reasoning, "One two");
    assert_eq!(parser.push("nk>\n\nHi <").content, "Hi");
    assert_eq!(parser.push("3 <tool_call>{\"name\": \"wait\"}").content, " <3");
    assert_eq!(parser.push("</tool_call>").tool_calls[0].arguments, "{}");
}

#[test]
fn reasoning_that_the_prompt_opens_or_closes_is_followed() {
    let opened = format("{{ messages[0].content }}<think>\n", &chat());
    assert_eq!(parts(&parse(&opened, "Hm.\n</think>\n\nYes")), ("Yes", "Hm.", vec![]));
    assert_eq!(parts(&parse(&opened, "Cut sh")), ("", "Cut sh", vec![]));
    let closed = format("{{ messages[0].content }}<think></think>", &chat());
    assert_eq!(parse(&closed, "<think> is a tag").content, "<think> is a tag");
    assert!(!opened.has_hidden_markers());
}

#[test]
fn harmony_s_channels_are_kept_apart() {
    let format = format(&template("harmony"), &chat());
    let text =
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.";
    assert_eq!(parts(&parse(&format, text)), ("Yes.", "Hm.", vec![]));
    let text = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.wait\
        <|channel|>commentary json<|message|>{}";
    assert_eq!(parts(&parse(&format, text)), ("Wait.", "", vec![("wait", json!({}))]));
    assert!(format.has_hidden_markers());
}

#[test]
fn a_call_may_hold_its_own_marker_and_python_s_spellings() {
    let text = r#"<tool_call>{"arguments": {"code": "</tool_call>"}, "name": "x"}</tool_call>"#;
    let reply = parse(&format(&template("hermes"), &chat()), text);
    assert_eq!(parts(&reply).2, [("x", json!({"code": "</tool_call>"}))]);

    let text = r#"<|tool_call_start|>[x(a='it\'s "\x41"', b=[True, None,], c={'k': 1e3})]"#;
    let reply = parse(&format(&template("lfm"), &chat()), text);
    assert_eq!(
        parts(&reply).2,
        [("x", json!({"a": "it's \"A\"", "b": [true, null], "c": {"k": 1e3}}))]
    );
}

#[test]
fn a_damaged_call_is_content_and_never_a_panic() {
    let hermes = format(&template("hermes"), &chat());
    let deep = format!("<tool_call>{}</tool_call>", "[".repeat(20_000));
    for text in [r#"<tool_call>{"name": "wait", "argu"#, "<tool_call>no</tool_call> more", &deep] {
        assert_eq!(parts(&hermes.parse(text)), (text, "", vec![]));
    }
    let mut rng = Pcg64::seed_from_u64(2);
    for (name, _) in TURNS {
        let format = format(&template(name), &chat());
        let text = rendered(format.tokenizer(), "SAID <b>", &calls()).unwrap();
        for _ in 0..20 {
            parse(&format, &String::from_iter(text.chars().filter(|_| rng.random_bool(0.98))));
        }
    }
}

#[test]
fn a_template_that_knows_no_tools_is_told_of_them_and_of_past_calls() {
    let call = json!({"function": {"name": "wait", "arguments": {"n": 1}}});
    let mut chat = chat();
    let messages = json!([
        {"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "one<|im_end|>"}, {"role": "tool", "content": "two"},
    ]);
    let format = format(PLAIN, chat.set("messages", messages).unwrap());
    let prompt = format.tokenizer().decode(&format.prompt().unwrap()).unwrap();
    let end = "Go\nassistant: {\"name\": \"wait\", \"arguments\": {\"n\":1}}\nuser: The tool \
        returned: one<|im_end|>\nThe tool returned: two\nassistant:";
    assert!(prompt.contains("run-it.now") && prompt.ends_with(end), "{prompt}");
    let reply = parse(&format, r#" {"name": "wait", "arguments": {}}"#);
    assert_eq!(parts(&reply), ("", "", vec![("wait", json!({}))]));
}
