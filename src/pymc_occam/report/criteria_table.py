"""The table of criteria."""

import textwrap
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from pymc_occam.notes import ComparisonNote, Note, in_words, occurrences
from pymc_occam.report.html import HtmlTable, render
from pymc_occam.report.text import bullets, number
from pymc_occam.selection.columns import Criterion
from pymc_occam.selection.ranking import best_first, is_decided, shares_of_wins


class Criteria(pd.DataFrame):
    """Utilities in nats, a row a model and a column a criterion. Printing it marks the winners.

    It is a DataFrame, and whatever is computed from it is a plain one.
    """

    @classmethod
    def of(
        cls, columns: Mapping[str, Criterion], k: dict[str, float], notes: Iterable[Note]
    ) -> "Criteria":
        table = cls(
            {key: [x.utility.get(name, np.nan) for name in k] for key, x in columns.items()},
            index=pd.Index(list(k), name="model", tupleize_cols=False),
            dtype=float,
        )
        table.attrs = {
            "scale": "utility",
            "k": k,
            "incomparable": [key for key, column in columns.items() if not column.comparable],
            "reasons": {key: dict(column.reasons) for key, column in columns.items()},
            "notes": in_words((*notes, *_by_penalty({key: x.notes for key, x in columns.items()}))),
        }
        return table

    @classmethod
    def viewing(cls, table: pd.DataFrame) -> "Criteria":
        """Any frame of utilities, such as a selection from a table of criteria."""
        if not isinstance(table, pd.DataFrame) or table.empty:
            raise TypeError(f"Expected the table from `criteria`, not {type(table).__name__}.")
        view = cls(table.astype(float))
        view.attrs = table.attrs
        return view

    @property
    def best(self) -> pd.Series:
        """Each criterion's winner; None if a cell is unknown or unchecked, or none is finite."""
        k = np.array([self.attrs.get("k", {}).get(name, 0.0) for name in self.index])
        names = list(self.index)
        winners = [
            names[best_first(column, k, names)[0]] if is_decided(column) else None
            for column in self._contested()
        ]
        return pd.Series(winners, self.columns, dtype=object, name="best")

    @property
    def reasons(self) -> pd.DataFrame:
        """Why each cell is infinite or unknown; empty text for the others."""
        known = self.attrs.get("reasons", {})
        cells = [[known.get(key, {}).get(name, "") for key in self.columns] for name in self.index]
        return pd.DataFrame(cells, self.index, self.columns)

    @property
    def notes(self) -> tuple[str, ...]:
        """The reasons, and any other caveat, in plain words."""
        reasons = {
            key: [ComparisonNote.TEXT(text=x).about(name) for name, x in column.items() if x]
            for key, column in self.reasons.items()
        }
        return (*in_words(_by_penalty(reasons)), *self.attrs.get("notes", ()))

    @property
    def heading(self) -> str:
        """The table's scale, in words."""
        if self.attrs.get("scale") == "deviance":
            return "Deviance scale (-2 × utility), lower is better"
        return "Utility in nats, higher is better"

    def deviance(self) -> "Criteria":
        """The table times -2, as journals print AIC, BIC and LOOIC. Lower is better."""
        table = Criteria(-2 * self.utilities())
        table.attrs = self.attrs | {"scale": "deviance"}
        return table

    def utilities(self) -> pd.DataFrame:
        """The table in nats, whichever scale it is on."""
        factor = -0.5 if self.attrs.get("scale") == "deviance" else 1.0
        return pd.DataFrame(factor * self.to_numpy(dtype=float), self.index, self.columns)

    def verdict(self) -> str:
        """Which criteria choose which model, in plain words."""
        choices: dict[tuple[str, ...], list[str]] = {}
        for key, cells in zip(self.columns, self.winning().T, strict=True):
            choices.setdefault(tuple(map(str, self.index[cells])), []).append(str(key))
        undecided = choices.pop((), [])
        sentences = [
            f"{', '.join(names)} {'are tied for' if names[1:] else 'is'} best by {', '.join(keys)}."
            for names, keys in choices.items()
        ]
        if len(choices) == 1 < len(self.columns) and not undecided and len(*choices) == 1:
            sentences = [f"Every criterion chooses {next(iter(choices))[0]}."]
        elif choices and not set.intersection(*map(set, choices)):
            sentences.insert(0, "The criteria disagree.")
        if undecided:
            sentences.append(f"There is no winner by {', '.join(undecided)}.")
        return " ".join(sentences)

    def winning(self) -> np.ndarray:
        """Mask of each column's winning cell, and of any that are tied with it."""
        return shares_of_wins(self._contested()).T > 0

    def _contested(self) -> np.ndarray:
        """The utilities by criterion, but NaN where they are not known to be on one scale."""
        incomparable = self.columns.isin(self.attrs.get("incomparable", ()))
        return np.where(incomparable, np.nan, self.utilities().to_numpy()).T

    def __repr__(self) -> str:
        if not self._is_numeric():
            return super().__repr__()
        cells = np.char.add(np.vectorize(number)(self), np.where(self.winning(), "*", " "))
        table = pd.DataFrame(cells, self.index.rename(None), self.columns).to_string()
        verdict = textwrap.fill(self.verdict(), 100)
        return "\n".join([f"{self.heading} (* best)", table, "", verdict, *bullets(self.notes)])

    def html_table(self) -> HtmlTable:
        caption = f"{self.heading}; each criterion's winner is in bold"
        return HtmlTable.of(caption, self.map(number), self.winning())

    def _repr_html_(self) -> str | None:
        if not self._is_numeric():
            return super()._repr_html_()
        return render(
            "view.html", table=self.html_table(), verdict=self.verdict(), notes=self.notes
        )

    def _is_numeric(self) -> bool:
        """False once a user has added a column of text, or emptied the table."""
        return not self.empty and all(dtype.kind in "fiu" for dtype in self.dtypes)


def _by_penalty(notes: Mapping[str, Iterable[Note]]) -> list[Note]:
    """Each note once, headed by the columns in which it is found."""
    where = occurrences(notes)
    return [
        ComparisonNote.UNDER_PENALTIES(penalties=keys, note=note) for note, keys in where.items()
    ]
