"""Fills in a schema for several texts in one batch, then asks a typed question, with no server.

python examples/extract.py [MODEL]
"""

import sys

import stoker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDERS = ["Please send 3 lamps to Oslo.", "We need 12 chairs in Lisbon, today!"]
SCHEMA = {
    "type": "object",
    "properties": {"quantity": {"type": "integer", "maximum": 999}, "city": {"type": "string", "maxLength": 20}},
    "required": ["quantity", "city"],
    "additionalProperties": False,
}
URGENT = {"type": "noul", "instructions": "Is the order urgent?"}


def main(model: str = MODEL) -> None:
    with stoker.LLM(model) as llm:
        chats = [[{"role": "user", "content": f"{order}\nGive the quantity and the city as JSON."}] for order in ORDERS]
        for order, filled in zip(ORDERS, llm.chat(chats, json_schema=SCHEMA, temperature=0), strict=True):
            answers = llm.decide(order, {"urgent": URGENT})["answers"]
            print(f"{answers['urgent']['noul']:.2f} urgent:", " ".join(filled.text.split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
