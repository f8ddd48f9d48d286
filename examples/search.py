"""Finds the note nearest to a question, and streams an answer from it, with OpenAI's SDK and one server.

stoker serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2
python examples/search.py [URL]
"""

import sys

import numpy as np
from openai import OpenAI

WRITER, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
NOTES = ["Lunch is served at noon.", "The spare key is under the blue pot.", "Invoices are paid on Fridays."]
QUESTION = "Where is the spare key?"


def main(url: str = "http://127.0.0.1:8000") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    question, *notes = (
        each.embedding for each in client.embeddings.create(model=EMBEDDER, input=[QUESTION, *NOTES]).data
    )
    nearest = NOTES[np.argmax(np.dot(notes, question))]
    print("Found:", nearest)
    for chunk in client.chat.completions.create(
        model=WRITER,
        messages=[{"role": "user", "content": f"{nearest}\n{QUESTION}"}],
        max_tokens=32,
        temperature=0,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
