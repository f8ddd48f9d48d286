"""JSON content as the text that a model reads. These are kev's rules, on which its checkpoints depend."""

from collections.abc import Mapping

from stoker.decisions.questions import Question


def render(content: object, depth: int = 0) -> str:
    indent = "  " * depth
    if isinstance(content, Mapping):
        return "\n".join(
            f"{indent}{key}:\n{render(value, depth + 1)}"
            if isinstance(value, Mapping | list | tuple)
            else f"{indent}{key}: {render(value)}"
            for key, value in content.items()
        )
    if isinstance(content, list | tuple):
        return "\n".join(f"{indent}- {render(item, depth + 1).lstrip()}" for item in content)
    return "" if content is None else str(content)


def option_names(question: Question) -> tuple[str, ...]:
    return ("no", "yes") if question.type == "noul" else question.keys


def option_texts(question: Question) -> list[str]:
    if question.type == "score":
        return [render(level) for level in question.descriptions]
    return [
        name if description in (None, "") else f"{name}: {render(description)}"
        for name, description in zip(option_names(question), question.descriptions, strict=True)
    ]
