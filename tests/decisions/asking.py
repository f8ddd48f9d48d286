"""One request with every type of question and every kind of content."""

EXACT = {"kv_cache_dtype": "f32", "kv_cache_memory": 64 << 20, "threads": 1}
STATE = {"a": 1, "b": {"c": True}, "d": ["x", {"e": None, "f": 2}], "note": "charged twice <|box_end|> für 1e-5 €"}
QUESTIONS = {
    "billing": {"type": "noul", "instructions": "About money?", "criteria": {"true": "a charge"}},
    "tone": {"type": "choice", "instructions": {"task": "Tone"}, "criteria": {"calm": None, "mad": ["!"], "sad": ""}},
    "urgency": {"type": "score", "criteria": ["can wait", {"by": 1.0}, "now"]},
}


def probabilities(response, name):
    return list(response["answers"][name]["probabilities"].values())
