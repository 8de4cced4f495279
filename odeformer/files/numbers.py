"""The numbers in a frame's columns, with a decimal point or a decimal comma."""

import re

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.frames import Frame
from odeformer.files.labels import MISSING

_SWITCHES = {"true": "1", "false": "0"}
_OTHER = {".": ",", ",": "."}
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d*)?"  # as in 12,345.6
_WRITTEN = r"[-+]?\d*[{1}]\d+(?:[eE][-+]?\d+)?|" + _GROUPED
_POINTS_IN_THREES = re.compile(_GROUPED.format(".", ","))
_LARGEST = 1e100  # whose squares can still be summed


class Numbers:
    """A table has one decimal mark. Unless that is given, its cells tell, or else the `usual`."""

    def __init__(self, frame: Frame, decimal: str | None = None, usual: str | None = None) -> None:
        self.frame, self.decimal, self._usual = frame, decimal, usual
        self._columns: dict[str, _Cells] = {}

    def like(self, frame: Frame) -> "Numbers":
        """Those of a frame that holds this one's cells, and more."""
        return Numbers(frame, self.decimal, self._usual)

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

    def some_text(self, column: str) -> str:
        """Its first cell that is neither blank nor a number, if it has one."""
        cells = self._cells(column)
        is_text = np.isnan(cells.numbers(".")) & (cells.texts != "").to_numpy()
        return next(iter(self.frame.distinct(column)[1][is_text]), "")

    def read(self, column: str, rows: np.ndarray | None = None) -> np.ndarray:
        """In float64, with NaN for a blank. Only the cells of `rows` need to be numbers."""
        if self._is_stored(column):
            values = self.frame.table[column].to_numpy(np.float64, na_value=np.nan)
            wrong = abs(values) > _LARGEST
        else:
            cells = self._cells(column)
            self.decimal = self.decimal or self._likely_mark()
            numbers = cells.numbers(self.decimal)
            values = numbers[cells.codes]
            wrong = (~(abs(numbers) <= _LARGEST) & (cells.texts != "").to_numpy())[cells.codes]
        if (wrong := wrong if rows is None else wrong & rows).any():
            row = int(wrong.argmax())
            fault = "infinite" if np.isinf(values[row]) else "too large"
            if np.isnan(values[row]):
                fault = "not a number" + " with the table's decimal comma" * (self.decimal == ",")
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
            return self._mark_without_commas(columns)
        texts = pd.concat([cells.texts for cells in columns], ignore_index=True)
        point, comma = (texts.str.fullmatch(_WRITTEN.format(_OTHER[mark], mark)) for mark in ".,")
        if point.sum() != comma.sum():
            return "." if point.sum() > comma.sum() else ","
        doubtful = texts[point & comma & texts.str.contains(",")]
        return "." if doubtful.empty else self._usual_mark(doubtful.iloc[0])

    def _mark_without_commas(self, columns: list["_Cells"]) -> str:
        """Points may mark thousands if three digits follow each, as 1.234 beside 987."""
        doubtful = None
        for cells in columns:
            plain, dotted = cells.texts[~cells.odd], []
            for text in (text for text in plain if "." in text):
                if not _POINTS_IN_THREES.fullmatch(text):
                    return "."
                dotted.append(text)
            if dotted and (self._usual or any(re.fullmatch(r"-?[1-9]\d\d", one) for one in plain)):
                doubtful = dotted[0]
        return self._usual_mark(doubtful) if doubtful else "."

    def _usual_mark(self, doubtful: str) -> str:
        if self._usual is None:
            raise UsageError(
                f"In {self.frame.source}, the mark in {doubtful} may be for decimals or thousands. "
                "Give --data.decimal , or --data.decimal ."
            )
        return self._usual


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
