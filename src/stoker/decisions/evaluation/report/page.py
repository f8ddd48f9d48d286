"""Filling the pages' templates."""

from pathlib import Path

import jinja2

from stoker.system.textfile import Json, write_text


def write_evaluation(path: Path, summary: Json) -> None:
    write_page(path, Path(__file__).with_name("evaluation.html"), summary=summary)


def write_page(path: Path, template: Path, **values: object) -> None:
    """`template` may extend frame.html, and use the macros of parts.html."""
    from stoker.decisions.evaluation.report import (
        charts,
        figures,  # matplotlib takes a second to import
    )

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"charts": charts, "figures": figures}
    environment.filters["fixed"] = lambda value: "-" if value is None else f"{value:.3f}"
    write_text(path, environment.get_template(template.name).render(values))
