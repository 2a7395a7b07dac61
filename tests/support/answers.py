"""What the stand-in model says: a pure function of the conversation, in no provider's format."""

import hashlib
import json

USAGE = {"input": 11, "output": 3, "cached": 4}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def texts(value):
    """The text of a request in any provider's format, system prompt first."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return [text for item in value for text in texts(item)]
    fields = ("system", "messages", "contents", "input", "content", "parts", "text")
    return texts([value[name] for name in fields if name in value]) if isinstance(value, dict) else []


def words(body):
    return ["said ", digest([texts(body), body.get("model")]), " ok"]


def instance(schema, body, path=""):
    """JSON that fits the schema. Verdicts are favourable unless the conversation says "unusual"."""
    usual = "unusual" not in " ".join(texts(body))
    if choices := schema.get("enum") or [one["const"] for one in schema.get("anyOf", []) if "const" in one]:
        return choices[0 if usual else -1]
    match schema.get("type"):
        case "object":
            return {name: instance(part, body, path + name) for name, part in schema["properties"].items()}
        case "array":
            return [instance(schema["items"], body, f"{path}{i}") for i in range(3)]
        case "boolean":
            return usual
        case "integer" | "number":
            return int(digest([texts(body), path]), 16) % 100
    return f"item {digest([texts(body), path])}"


def vector(text):
    return [1.0 + int(digit, 16) for digit in digest(text)]
