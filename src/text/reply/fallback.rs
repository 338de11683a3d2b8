//! Tools, calls and results for templates that would leave them out.

use serde_json::{Value, json};

use super::syntax::CallSyntax;
use super::tools::function_of;
use crate::Result;
use crate::text::{Chat, Tokenizer};

/// `chat`, with what the template does not render written into the messages' text.
pub(super) fn spell_out(tokenizer: &Tokenizer, chat: &Chat, syntax: &CallSyntax) -> Result<Chat> {
    let mut chat = chat.clone();
    let source = tokenizer.template_for(&chat)?;
    if !source.contains("tool_calls") {
        chat.messages.iter_mut().for_each(|message| write_calls(message, syntax));
    }
    if !["'tool'", "\"tool\"", "tool_calls"].iter().any(|sign| source.contains(sign)) {
        chat.messages = results_from_the_user(chat.messages);
    }
    if let Some(without) = chat.without_tools()
        && tokenizer.render(&without).ok() == Some(tokenizer.render(&chat)?)
    {
        let instruction = instruction(chat.tools().unwrap_or(&Value::Null), syntax);
        chat = without;
        // Some templates refuse a system message, and others write their own if there is none.
        match chat.messages.first_mut().map(|first| &mut first["content"]) {
            Some(Value::String(text)) => *text = format!("{instruction}\n\n{text}"),
            _ => chat.messages.insert(0, json!({ "role": "system", "content": instruction })),
        }
    }
    Ok(chat)
}

fn instruction(tools: &Value, syntax: &CallSyntax) -> String {
    let tools = tools.as_array().into_iter().flatten().map(|tool| function_of(tool).to_string());
    format!(
        "You can call these tools:\n{}\nTo call one, reply with nothing but:\n{}",
        Vec::from_iter(tools).join("\n"),
        syntax.write(&[("TOOL_NAME", &json!({ "PARAMETER": "VALUE" }))]),
    )
}

fn write_calls(message: &mut Value, syntax: &CallSyntax) {
    let calls = message["tool_calls"].as_array().into_iter().flatten().map(function_of);
    let calls = calls.map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"]));
    let calls = Vec::from_iter(calls);
    if !calls.is_empty() {
        let said = message["content"].as_str().unwrap_or_default();
        message["content"] = format!("{said}\n{}", syntax.write(&calls)).trim_start().into();
    }
}

/// Each run of tools' results becomes one message of the user's, so that the roles still alternate.
fn results_from_the_user(messages: Vec<Value>) -> Vec<Value> {
    let is_result = |message: &Value| message["role"] == "tool";
    let text = |result: &Value| match &result["content"] {
        Value::String(text) => format!("The tool returned: {text}"),
        other => format!("The tool returned: {other}"),
    };
    let runs = messages.chunk_by(|first, second| is_result(first) && is_result(second));
    let merged = runs.map(|run| {
        if !is_result(&run[0]) {
            return run[0].clone();
        }
        json!({ "role": "user", "content": Vec::from_iter(run.iter().map(text)).join("\n") })
    });
    merged.collect()
}
