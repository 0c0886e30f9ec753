"""Detection of option rows in books files, and validation of their deltas."""

import re
from datetime import date

import pandas as pd
import pytest

from volstream import VolstreamError
from volstream.producers.files.side_files.positions import read_books
from volstream.stream.schema.book import Position


@pytest.fixture
def read_quantities(tmp_path):
    def read_rows(headers, *rows):
        lines = [f"book,symbol,quantity,{headers}", *(f"desk,XYZ,10,{row}" for row in rows)]
        (tmp_path / "books.csv").write_text("\n".join(lines), "utf-8")
        positions = read_books(tmp_path / "books.csv")
        return [position.quantity * (1 if position.delta is None else position.delta) for position in positions]

    return read_rows


OPTION_CELLS = [
    *((header, "55") for header in ("Strike", "Strike Price ($)", "exercise_price")),
    *((header, "P") for header in ("Right", "Put/Call", "Call or Put", "C/P", "cp_flag", "Option Type")),
    *(("SecType", text) for text in ("OPT", "FOP", "WAR", "OPTIDX", "Warrants", "EQUITY_OPTION", "Put")),
    ("Asset Class", "Equity and Index Options"),
    ("Instrument", "OPTSTK"),
    ("Unrecognized", "put"),
    *(
        ("Description", text)
        for text in (
            "XYZ   270618P00055000",
            "O:XYZ270618P00055000",
            "-XYZ270618P55",
            "XYZ 18JUN27 55 P",
            "XYZ US 06/18/27 P55 Equity",
        )
    ),
]


@pytest.mark.parametrize(("header", "text"), OPTION_CELLS)
def test_option_requires_delta(read_quantities, header, text):
    expected = f"line 3: '{text}' in column '{header}' identifies an option.*column named delta"
    expected = expected.replace(header, re.escape(header))
    with pytest.raises(VolstreamError, match=expected):
        read_quantities(header, "", text)
    for placeholder in ("", "--", "N/A"):
        with pytest.raises(VolstreamError, match=expected):
            read_quantities(f"{header},delta", ",", f"{text},{placeholder}")
    assert read_quantities(f"{header},delta", ",", f"{text},-0.5") == [10, -5]


@pytest.mark.parametrize(("header", "text"), [("Type", "C"), ("Exercise Style", "A"), ("Vega", "0.2")])
def test_weak_evidence_requires_expiry(read_quantities, header, text):
    assert read_quantities(f"{header},Expiry", f"{text},") == [10]
    with pytest.raises(VolstreamError, match="identifies an option"):
        read_quantities(f"{header},Expiry", f"{text},20270618")


@pytest.mark.parametrize("placeholder", ["", "0", "0.00", "0.0E+00", "--", "N/A"])
def test_shares_and_futures_ignore_placeholders(read_quantities, placeholder):
    rows = [
        f"STK,{placeholder},{placeholder},{placeholder},{placeholder}",
        f"FUT,20270618,{placeholder},{placeholder},{placeholder}",
    ]
    assert read_quantities("SecType,Expiry,Right,Strike,Delta", *rows, "OPT,20270618,C,55,0") == [10, 10, 0]


def test_names_that_resemble_options_are_shares():
    frame = pd.DataFrame({"book": "Options", "symbol": ["OPT", "CALL", "WAR"], "quantity": 1})
    frame = frame.assign(Name="Option Care Inc", Category="Option Income ETF", Underlying=frame["symbol"])
    assert len(read_books(frame)) == 3


@pytest.mark.parametrize(
    "columns", [{"strike": [None, 55.0], "delta": float("nan")}, {"symbol": ["XYZ", "XYZ270618C00055000"]}]
)
@pytest.mark.parametrize("amount", ["value", "quantity"])
def test_data_frame_with_option_is_rejected(columns, amount):
    with pytest.raises(VolstreamError, match=r"line 3: .* identifies an option"):
        read_books(pd.DataFrame({"book": "desk", "symbol": "XYZ", amount: 10} | columns))


@pytest.mark.parametrize(
    ("headers", "rows", "expected"),
    [
        ("Option Delta", ["", "-0.5"], [10, -5]),
        ("Multiplier,Delta", ["100,0"], [0]),
        ("Strike,Delta,Position Delta", [",,10", "55,0.5,5"], [10, 5]),
    ],
)
def test_delta_is_applied(read_quantities, headers, rows, expected):
    assert read_quantities(headers, *rows) == expected


@pytest.mark.parametrize(
    ("headers", "row", "expected"),
    [
        ("Position Delta", "-400", "'Position Delta' cannot be applied"),
        ("Greeks (delta)", "0.5", "cannot be applied"),
        ("Δ", "0.5", "cannot be applied"),
        ("Delta,Option Delta", ",0.5", "'Option Delta' differs from column 'Delta'"),
        ("Delta", "0", "ambiguous"),
        ("Strike,Delta", "#DIV/0!,0", "is not a number"),
        ("Right,Delta", "P,0.5", "wrong sign"),
        ("Right,Delta", "Call,-0.5", "wrong sign"),
    ],
)
def test_unusable_delta_is_rejected(read_quantities, headers, row, expected):
    with pytest.raises(VolstreamError, match=f"line 2: .*{expected}"):
        read_quantities(headers, row)


@pytest.mark.parametrize(
    "columns",
    [
        {"symbol": "XYZ   270618P00055500"},
        {"symbol": "-XYZ270618P55.5"},
        {"symbol": "XYZ 06/18/2027 55.50 P"},
        {"symbol": "XYZ 18JUN27 55.5 P"},
        {"symbol": "XYZ1270618P00055500", "underlying": "XYZ"},
        {"symbol": "XYZ", "right": "Put", "strike": "$55.50", "expiry": "20270618", "price": 2, "value": 2000},
    ],
)
def test_option_terms_fill_position_fields(columns):
    terms = {"instrument": "option", "delta": -0.4, "strike": 55.5, "expiry": date(2027, 6, 18), "right": "P"}
    frame = pd.DataFrame([{"quantity": 10, "delta": -0.4} | columns])
    assert read_books(frame) == [Position("book", "XYZ", None, 10, 100, **terms)]


def test_contract_months_identify_futures():
    positions = read_books(pd.DataFrame({"symbol": "ES", "quantity": [1, -1], "expiry": ["202703", "202706"]}))
    assert [position.position_id for position in positions] == ["ES 202703", "ES 202706"]
