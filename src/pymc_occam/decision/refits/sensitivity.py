"""How the decision changes with the weight that the prior is given."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity:
    """The decision at each concentration. Printing it gives the utilities and the switches.

    Attributes
    ----------
    table : pandas.DataFrame
        The columns of `Comparison.table`, indexed by concentration and model.
    best : pandas.Series
        The winner at each concentration; None if a fit failed or every utility is -inf.
    switches : pandas.DataFrame
        Each ``concentration`` at which the winner changes, with the winners ``before`` and
        ``after`` it. The values are found by root-finding between the points of the grid; one
        is NaN if a fit failed on the way.
    penalty : str
    notes : tuple of str
        Caveats, in plain words.
    """

    table: pd.DataFrame
    best: pd.Series
    switches: pd.DataFrame
    penalty: str
    notes: tuple[str, ...] = ()

    @property
    def utility(self) -> pd.DataFrame:
        """Expected utilities in nats, a row a concentration and a column a model."""
        return self._wide("utility")

    @property
    def p_best(self) -> pd.DataFrame:
        """The probability of being best, a row a concentration and a column a model."""
        return self._wide("p_best")

    def _wide(self, column: str) -> pd.DataFrame:
        return self.table[column].unstack("model")[self.table.index.unique("model")]

    def __repr__(self) -> str:
        shown = self.utility.rename(index="{:.4g}".format)
        shown.insert(len(shown.columns), "best", self.best.to_numpy(), allow_duplicates=True)
        verdict = [
            f"The winner changes from {before} to {after} at a concentration of {at:.4g}."
            for at, before, after in self.switches.itertuples(index=False)
        ]
        if not verdict and self.best.notna().all():
            verdict = [f"{self.best.iloc[0]} is best at every concentration that was tried."]
        heading = f"Utility in nats (higher is better), with the penalty {self.penalty!r}"
        table = shown.to_string(float_format="{:.2f}".format)
        return "\n".join([heading, table, "", *verdict, *self.notes])
