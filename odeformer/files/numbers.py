"""The numbers in a frame's columns, with a decimal point or a decimal comma."""

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.frames import Frame
from odeformer.files.labels import MISSING

_SWITCHES = {"true": "1", "false": "0"}
_OTHER = {".": ",", ",": "."}
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d*)?"  # as in 12,345.6
_WRITTEN = r"[-+]?\d*[{1}]\d+(?:[eE][-+]?\d+)?|" + _GROUPED


class Numbers:
    """A table has one decimal mark. Unless that is given, its cells tell."""

    def __init__(self, frame: Frame, decimal: str | None = None) -> None:
        self.frame, self._decimal = frame, decimal
        self._columns: dict[str, _Cells] = {}

    def like(self, frame: Frame) -> "Numbers":
        """Those of a frame that holds this one's cells, and more."""
        return Numbers(frame, self._decimal)

    def fills(self, column: str) -> bool:
        """Whether at least half of its filled cells are numbers, under either mark."""
        if self._is_stored(column):
            return bool(self.frame.table[column].notna().any())
        cells = self._cells(column)
        numeric = ~np.isnan(cells.numbers("."))
        if (cells.texts[~numeric] != "").any():
            numeric |= ~np.isnan(cells.numbers(","))
        return (
            0 < numeric[cells.codes].sum() >= (cells.texts != "").to_numpy()[cells.codes].sum() / 2
        )

    def read(self, column: str, rows: np.ndarray | None = None) -> np.ndarray:
        """In float64, with NaN for a blank. Only the cells of `rows` need to be numbers."""
        if self._is_stored(column):
            values = self.frame.table[column].to_numpy(np.float64, na_value=np.nan)
            wrong = np.isinf(values)
        else:
            cells = self._cells(column)
            self._decimal = self._decimal or self._likely_mark()
            numbers = cells.numbers(self._decimal)
            values = numbers[cells.codes]
            wrong = (~np.isfinite(numbers) & (cells.texts != "").to_numpy())[cells.codes]
        if (wrong := wrong if rows is None else wrong & rows).any():
            row = int(wrong.argmax())
            fault = "infinite" if np.isinf(values[row]) else "not a number"
            raise UsageError(
                f"{column} is {str(self.frame.table[column][row])!r} in {self.frame.place(row)}, "
                f"which is {fault}. Mend it, or leave the cell blank for a missing reading."
            )
        return values

    def _is_stored(self, column: str) -> bool:
        return pd.api.types.is_numeric_dtype(self.frame.table[column])

    def _cells(self, column: str) -> "_Cells":
        if column not in self._columns:
            self._columns[column] = _Cells(*self.frame.distinct(column))
        return self._columns[column]

    def _likely_mark(self) -> str:
        """That under which more cells are numbers. A cell such as 1,234 is one under both."""
        columns = [self._cells(name) for name in self.frame.table if not self._is_stored(name)]
        if not any(cells.texts[cells.odd].str.contains(",").any() for cells in columns):
            return "."
        texts = pd.concat([cells.texts for cells in columns], ignore_index=True)
        point, comma = (texts.str.fullmatch(_WRITTEN.format(_OTHER[mark], mark)) for mark in ".,")
        if point.sum() != comma.sum():
            return "." if point.sum() > comma.sum() else ","
        if (doubtful := texts[point & comma & texts.str.contains(",")]).empty:
            return "."
        raise UsageError(
            f"In {self.frame.source}, the comma of {doubtful.iloc[0]} may mark decimals or "
            "thousands. Give --data.decimal , or --data.decimal ."
        )


class _Cells:
    """A column's distinct texts. Most are plain numbers, so only the `odd` ones are looked into."""

    def __init__(self, codes: np.ndarray, texts: pd.Series) -> None:
        self.codes, self.texts, self.plain = codes, texts.copy(), _plain(texts)
        self.odd = np.isnan(self.plain)
        odd = texts[self.odd].str.lower().replace(_SWITCHES).str.replace("−", "-")
        odd = odd.str.replace(r"(?<=\d)[\s'’](?=\d{3}\b)", "", regex=True)  # as in 12 345
        self.texts[self.odd] = odd.mask(odd.isin(MISSING), "")

    def numbers(self, mark: str) -> np.ndarray:
        """NaN where a text is no number."""
        other, numbers = _OTHER[mark], self.plain.copy()
        chosen = self.odd.copy()
        if mark == ",":
            chosen |= np.array(["." in text for text in self.texts])
        texts = self.texts[chosen]
        grouped = texts.str.fullmatch(_GROUPED.format(other, mark))
        ungrouped = texts.str.replace(other, "").where(grouped, "")
        texts = texts.mask(texts.str.contains(other, regex=False), ungrouped)
        numbers[chosen] = _plain(texts.str.replace(",", "."))
        return numbers


def _plain(texts: pd.Series) -> np.ndarray:
    """to_numeric only finds the numbers, since its own conversion can miss the last bit."""
    found = pd.to_numeric(texts, errors="coerce").notna()
    return texts.where(found, "nan").to_numpy().astype(np.float64)
