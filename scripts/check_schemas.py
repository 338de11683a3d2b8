#!/usr/bin/env python3
"""Samples ten replies to each of twenty JSON schemas from a running server, and validates them.

usage: check_schemas.py [http://127.0.0.1:8080/v1]
needs: openai, jsonschema
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
import openai

Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(properties)}


def listing(items: Schema, most: int, least: int = 0) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD: Schema = {"type": "string", "maxLength": 16}
DIGIT: Schema = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS: list[Schema] = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    record(city={"enum": ["東京", "Zürich", 'a "quoted" one', None, 3]}),
    record(price={"type": "number", "exclusiveMinimum": -1.5, "maximum": 99.99}),
    record(count={"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 500}),
    record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(id={"type": "string", "format": "uuid"}),
    record(note={"type": ["string", "null"], "minLength": 5, "maxLength": 9}),
    record(inner=record(deeper=record(ok={"type": "boolean"}))),
    record(**{"a/b": DIGIT, 'c"\\': DIGIT, "é 😀": {"const": {"x": [1]}}}),
    record(a=DIGIT, b=WORD, c=DIGIT) | {"required": ["b"]},
    record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(street=WORD)}},
    record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"})]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    listing(record(title=WORD, done={"type": "boolean"}), 3, 2),
    listing(listing(DIGIT, 3, 3), 2, 2),
    {"type": "string", "minLength": 3, "maxLength": 40},
]


def is_valid(client: openai.OpenAI, schema: Schema, seed: int) -> bool:
    choice = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Make up a short example in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        temperature=1,
        seed=seed,
        max_tokens=1000,
    ).choices[0]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    text = choice.message.content or ""
    if choice.finish_reason == "stop" and validator.is_valid(json.loads(text)):
        return True
    print(f"{json.dumps(schema)}, seed {seed}, {choice.finish_reason}: {text[:200]!r}")
    return False


def main() -> None:
    url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8080/v1"
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    cases = [(schema, seed) for schema in SCHEMAS for seed in range(10)]
    with ThreadPoolExecutor(16) as pool:
        valid = sum(pool.map(lambda case: is_valid(client, *case), cases))
    print(f"{valid} of {len(cases)} replies are valid")
    sys.exit(valid < len(cases))


if __name__ == "__main__":
    main()
