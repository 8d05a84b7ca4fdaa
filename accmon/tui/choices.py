"""The columns that the config file chooses."""

from collections.abc import Sequence

from accmon.config import Config, suggestion
from accmon.output.columns import Column, Row
from accmon.output.job_columns import JOB_COLUMNS
from accmon.output.process_columns import process_columns

JOB_GRAPH_TITLE = "USE"


def _with_gpu(title: str) -> str:
    """In lower case. A TPU's columns go by the same titles as a GPU's."""
    return " ".join(title.lower().split()).replace("tpu", "gpu").replace("dev", "gpu")


def chosen(
    columns: list[Column[Row]], titles: Sequence[str], noun: str = "GPU"
) -> list[Column[Row]]:
    """Those with these titles, in that order, or all if there are none. GPU stands for `noun`."""
    if not titles:
        return columns
    by_title = {_with_gpu(each.title.replace(noun, "GPU")): each for each in columns}
    wanted = map(_with_gpu, titles)
    return [by_title[title] for title in dict.fromkeys(wanted) if title in by_title] or columns


def check_columns(config: Config) -> None:
    """Raises for a title that no column has, before the view takes the screen."""
    of_processes = [each.title for each in process_columns({"gpu"})]
    for key, known in (
        ("process_columns", of_processes),
        ("job_columns", [*JOB_COLUMNS, JOB_GRAPH_TITLE]),
    ):
        titles = [each.lower() for each in known]
        for name in getattr(config.view, key):
            if _with_gpu(name) not in titles:
                raise config.refusal(
                    f"view.{key}", f"no column {name!r}; {suggestion(name, titles)}"
                )
