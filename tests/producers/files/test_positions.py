"""Reading of positions from books files."""

from datetime import UTC, datetime

import pandas as pd
import pytest

from volstream import VolstreamError
from volstream.portfolio.positions import build_position_change
from volstream.producers.files.side_files.positions import read_books
from volstream.stream.schema.book import Position

EXPECTED_POSITIONS = [Position("Macro", "SPX", 1_250_000), Position("Macro", "NA", -500)]


def list_sizes(positions):
    """Return each symbol with the signed value, or number of units, that the portfolio stage takes from it."""
    return [(change.symbol, pytest.approx(change.size)) for change in map(build_position_change, positions)]


@pytest.fixture
def read_positions(tmp_path):
    def write_and_read(text, encoding="utf-8", **options):
        (tmp_path / "books.csv").write_text(text, encoding)
        return read_books(tmp_path / "books.csv", **options)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        'book,symbol,value\nMacro,^GSPC,"1,250,000"\nMacro,NA,(500)\n',
        'Positions\n\nPortfolio,Ticker,Market Value (USD),Note\r\nMacro, SPX ,"$1,250,000.00",\r\n'
        'Macro,NA,($500.00),hedge\r\nMacro,Total,"1,249,500",\r\nGrand total,,"1,249,500",\r\n',
        "book,symbol,Value ($m)\nMacro,SPX,1.25\nMacro,NA,-0.0005\n",
        "book,symbol,Notional [USDk]\nMacro,SPX,1250\nMacro,NA,-0.5\n",
        "book,symbol,Exposure (in $'000s)\nMacro,SPX,1250\nMacro,NA,(0.5)\n",
        "book,symbol,Value (MXN MTM)\nMacro,SPX,1250000\nMacro,NA,-500\n",
        "book;symbol;value\nMacro;SPX;1.250.000,00\nMacro;NA;-500,00\n",
        "book\tsymbol\tside\tnotional\tccy\nMacro\tSPX\tLong\t1250000\tUSD\nMacro\tNA\tShort\t500\tusd\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_spreadsheet_layouts_give_same_positions(read_positions, text, encoding):
    assert list_sizes(read_positions(text, encoding)) == [("SPX", 1_250_000), ("NA", -500)]


def test_quantities_times_and_limits_are_parsed(read_positions):
    text = """book,symbol,value,quantity,multiplier,delta,time,limit
        a,,,,,,,"50,000"
        a,ES,,-3,50,,2024-03-11 10:00,
        a,SPX,,10,100,-0.25,2024-03-12,
        a,TOTAL,7,,,,,"""
    assert read_positions(text, timezone="America/New_York") == [
        Position("a", "ES", None, -3, 50, datetime(2024, 3, 11, 14, tzinfo=UTC), 50_000),
        Position(
            "a", "SPX", None, 10, 100, datetime(2024, 3, 12, tzinfo=UTC), 50_000, instrument="option", delta=-0.25
        ),
        Position("a", "TOTAL", 7, limit=50_000),
    ]


def test_limit_and_value_units_are_independent(read_positions):
    assert read_positions("book,symbol,value (bn),VaR limit (mm)\na,A,2,3") == [Position("a", "A", 2e9, limit=3e6)]


def test_positions_are_read_from_data_frame():
    frame = pd.DataFrame({"book": "Macro", "symbol": ["I:SPX", "NA"], "value": [1.25e6, -500]})
    assert read_books(frame) == EXPECTED_POSITIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("book,value\nA,1", "header row with symbol"),
        ("book,symbol,weight\na,A,1", "value or quantity"),
        ("book,symbol,exposure (% of NAV)\na,A,1", "in percent"),
        ("book,symbol,value\n", "no position"),
        ("book,symbol,value\na,A,1,250,000", "line 2 has more cells"),
        ("book,symbol,value\na,A,1\na,B,#N/A", "line 3"),
        ("book,symbol,value\na,A,1\n,B,2", "line 3: the book is empty"),
        ("book,symbol,value\na,A,1\na,B,\na,C,1", "line 3: give a value or a quantity"),
        ("book,symbol,value\na,A,1\na,B,1e30", "line 3: the value is out of range"),
        (f"book,symbol,value\n{'a' * 65},A,1", "line 2: the book must be 1 to 64"),
        ("symbol,value\nA,1\nBBB,", "line 3: give a value or a quantity"),
        ("symbol,Value (USD zillions)\nA,1", "'zillions' is not a known unit"),
        ("Values in USD zillions\nsymbol,value\nA,1", "line 1: 'zillions' is not a known unit"),
        ("In millions of zloty\nsymbol,value\nA,1", "'zloty' is not a known unit"),
        ("In thousands\nsymbol,quantity\nA,1", "may apply to it"),
        ("symbol,quantity,price,value\nA,10,5,137", "line 2: the value is 2.74 times"),
        ("symbol,class,quantity,price,value\nA,Equity,10,5,5000", "100 times"),
        ("symbol,quantity,price,value,ccy\nA,10,5,50,USD\nB,10,5,500,EUR", "line 3: the value is 10 times"),
        ("symbol,quantity,value\nA,10,-50", "sign the quantity"),
        ("symbol,quantity,Lot Size\nA,10,75", "column named multiplier"),
        ("symbol,Asset Class,Market Value\nA,Futures,0", "not its exposure"),
        ("symbol,Asset Class,quantity,Market Value\nA,Futures,2,0", "column named multiplier"),
        ("symbol,value,notional\nA,5,1000", "the value and the notional differ"),
        ("symbol,quantity,Action\nA,10,Sell", "'Action' may be a side"),
        ("symbol,quantity,Is Short\nA,10,TRUE", "could change the position"),
        ("symbol,quantity,Price Factor\nA,10,50", "could change the position"),
        ("symbol,shares,contracts\nA,10,5", "differ; remove one"),
        ("book,symbol,quantity\na,A,1\n,TOTAL.PA,7", "line 3: the book is empty"),
        ("symbol,value\nA,1\nB,2\nAccount Total,9", "not the sum"),
        ("symbol,quantity,level\nA,100,SUMMARY\nA,60,LOT", "not the sum of its lots"),
        ("symbol,Market Value,currency\nA,1,USD\nB,2,JPY", "or in the account's currency"),
        ("symbol,quantity,value,currency\nA.L,1,5,USD", "USD or GBX"),
        ("book,symbol,value,parent\na,A,1,x\na,B,1,y", "one parent"),
        ("book,symbol,value,quantity\na,SPX,1,\na,^GSPC,,2", "both by value and by quantity"),
        ("book,symbol,value,multiplier\na,A,1,50", "applies to a quantity"),
        ("book,symbol,value\nmacro,A,1\nMacro,B,2", "line 3: the book 'Macro' looks like 'macro'"),
        ("book,symbol,value,side\na,A,-1,long", "negative amount"),
        ("book,symbol,value,limit\na,A,1,5\na,B,1,6", "one limit"),
        ("book,symbol,value,limit\na,A,1,\nA,,,6", "which has no position"),
        ("book,symbol,value,time\na,A,1,2024-03-11 10:00", "needs a zone"),
        ("book,symbol,value,date\na,A,1,01/02/2024\na,A,2,01/03/2024\na,A,3,01/04/2024", "as 2024-01-31"),
    ],
)
def test_invalid_or_ambiguous_books_file_reports_cause(read_positions, text, message):
    with pytest.raises(VolstreamError, match=message):
        read_positions(text)


@pytest.mark.parametrize(
    ("title", "header", "expected"),
    [
        *(("", f"Value ({note})", 2e6) for note in ("USD mil", "MUSD", "Mio. EUR", "US$ m", "000,000")),
        *(("", f"Value ({note})", 2e3) for note in ("1000s", "TEUR", "k€", "x 1,000")),
        ("", "Value (bln)", 2e9),
        ("", "Value (Rs. lacs)", 2e5),
        ("", "Market Value USDm", 2e6),
        ("", "value_usd_mn", 2e6),
        ("", "Mkt Val (Market Value)", 2),
        ("Positions in USD millions", "Value", 2e6),
        ("Positions in USD millions", "Value (m)", 2e6),
        ("Positions (in thousands of euros)", "Value", 2e3),
        ("Holdings ($000)", "Value", 2e3),
        ("Holdings TEUR", "Value", 2e3),
        *((title, "Value", 2) for title in ("Fund Class B USD", "Russell 1000", "AUM: USD 5 million", "Fund (B)")),
        ("Net assets (millions),120", "Value", 2),
        ("Ticker,FUND", "Value", 2),
    ],
)
def test_unit_in_header_or_title_is_applied(read_positions, title, header, expected):
    assert list_sizes(read_positions(f'{title}\nsymbol,"{header}"\nA,2')) == [("A", expected)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("symbol,quantity,Position Type\nA,5,Long\nB,5,Short", [("A", 5), ("B", -5)]),
        ("symbol,quantity,B/S\nA,5,B\nB,5,S", [("A", 5), ("B", -5)]),
        ("symbol,quantity,Term,Rating\nA,5,Short,Sell", [("A", 5)]),
        ("symbol,value,Position\nA,5,Short", [("A", -5)]),
        ("symbol;quantity;value\nA;1.200;12.300,50", [("A", 1200)]),
        ("symbol,quantity\nA,1\nB,1\nSUM,2\nNAV,4", [("A", 1), ("B", 1), ("SUM", 2), ("NAV", 4)]),
        ("symbol,name,quantity,price,value\nEUR,EUR/USD,5000,1,-3", [("EURUSD", 5000)]),
        ("symbol,lots,Lot Size\nA,2,75", [("A", 150)]),
        ("symbol,quantity,Lot Size,price,value\nA,150,75,10,1500", [("A", 150)]),
        ("symbol,quantity,price,value\nA,10,5,50\nES,-2,5000.25,-500025", [("A", 10), ("ES", -100)]),
        ("symbol,quantity,price,value\nA.L,10,500,50", [("A.L", 10)]),
        ("symbol,class,Market Value,Notional Value\nA,Equity,7,7\nB,Futures,0,500", [("A", 7), ("B", 500)]),
        ("symbol,class,quantity,price,Market Value,Notional\nB,Futures,2,100,0,10000", [("B", 100)]),
        ("symbol,class,quantity,multiplier,price,Market Value\nB,FUT,2,50,100,-35", [("B", 100)]),
        ("symbol,quantity,level\nA,100,SUMMARY\nA,60,LOT\nA,40,LOT\nB,5,LOT", [("A", 100), ("B", 5)]),
        ("book,symbol,value\nb,A,1\nb,Total,5", [("A", 1), ("Total", 5)]),
        ("book,symbol,value\nb,A,1\nb,B,4\nb,TOTAL,5", [("A", 1), ("B", 4)]),
        ("symbol,value\nPortfolio Total,5\nA,1\nB,4", [("A", 1), ("B", 4)]),
        ("symbol,value\nA,1\nB,4\n,5", [("A", 1), ("B", 4)]),
        ("symbol,value\nA,1\nSubtotal,1\nB,4\nSubtotal,4\nTotal,5", [("A", 1), ("B", 4)]),
        ("symbol,name,shares,value\nA,Alpha,1,9\n-,Private Co,5,70", [("A", 1), ("Private Co", 70)]),
    ],
)
def test_each_position_counts_once_at_its_size(read_positions, text, expected):
    assert list_sizes(read_positions(text)) == expected


def test_export_of_several_accounts_is_read_and_summarized(read_positions):
    header = "Symbol,Qty (Quantity),Price,Mkt Val (Market Value),Cost Basis,Security Type"
    text = f"""Positions for all accounts

        Joint ...1
        {header}
        A,10,$5.00,$50.00,$40.00,Equity
        Cash & Cash Investments,--,--,$7.00,--,Cash and Money Market
        Account Total,--,--,$57.00,$40.00,--

        Pension ...2
        {header}
        CASH,2,$30.00,$60.00,$40.00,Equity"""
    summaries = []
    assert read_positions(text, on_summary=summaries.append) == [
        Position("Joint ...1", "A", quantity=10),
        Position("Joint ...1", "Cash & Cash Investments", 7, instrument="cash"),
        Position("Pension ...2", "CASH", quantity=2),
    ]
    for clause in ("'Qty (Quantity)' as quantity", "not used: 'Cost Basis'", "cash: line 6", "(total): line 7"):
        assert clause in summaries[0]


def test_cash_account_type_does_not_make_shares_cash(read_positions):
    text = """Symbol,Quantity,Last Price,Current Value,Type
        CORE**,,,$9.00,Cash
        A,5,$1.00,$5.00,Cash
        Pending Activity,,,-$2.00,"""
    assert [position.instrument for position in read_positions(text)] == ["cash", None, "cash"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("symbol,value,currency\nA,1,USD\nB,2,JPY", ["USD", "JPY"]),
        ("symbol,value\nA,$1\nB,€2", ["USD", "EUR"]),
        ("symbol,Market Value (USD),currency\nA,1,USD\nB,2,JPY", ["USD", "USD"]),
        ("symbol,Market Value (local),currency\nA,1,USD\nB,2,JPY", ["USD", "JPY"]),
        ("symbol,Market Value,currency\nA,$1,CAD\nB,$2,JPY", ["CAD", None]),
        ("symbol,Market Value,Weight,currency\nA,10,25,USD\nB,30,75,JPY", [None, None]),
        ("symbol,Market Value,currency\nA,10,USD\nB,30,JPY\nTotal,40,", [None, None]),
        ("symbol,quantity,price,value,currency\nA,1,5,5,USD\nB,100,3000,2013,JPY\nC,,,9,JPY", ["USD", "JPY", None]),
        ("symbol,quantity,price,value,Currency,Market Currency\nB,100,20,2000,USD,JPY", ["JPY"]),
        ("symbol,quantity,value,currency\nA,1,5,USD\nB.TO,1,5,USD", ["USD", None]),
        ("symbol,quantity,value,currency\nA.L,1,5,GBP", [None]),
        ("symbol,quantity,currency\nA.L,1,GBP", ["GBP"]),
    ],
)
def test_currency_is_that_of_the_amount_used(read_positions, text, expected):
    assert [position.currency for position in read_positions(text)] == expected


def test_value_in_base_currency_keeps_listing_currency_risk(read_positions):
    text = "symbol,Value (USD)\nB.TO,5"
    assert read_positions(text, base_currency="USD") == [Position("books", "B.TO", 5)]
    assert read_positions(text, base_currency="EUR") == [Position("books", "B.TO", 5, currency="USD")]


def test_foreign_cash_is_held_in_its_own_currency(read_positions):
    text = "Ticker,Asset Class,Market Value,Quantity,Currency\nJPY,Cash,100,15000,USD"
    assert read_positions(text) == [Position("books", "JPY", 15000, instrument="cash", currency="JPY")]


def test_row_without_symbol_gives_limit_or_parent(read_positions):
    text = "book,symbol,value,limit,parent,position id\nfirm,,,9,,\ndesk,,,,firm,\ndesk,A,1,,,p1"
    assert read_positions(text) == [
        Position("desk", "A", 1, parent="firm", position_id="p1"),
        Position("firm", limit=9),
    ]


def test_date_order_is_applied(read_positions):
    [position] = read_positions("symbol,value,date\nA,1,03/02/2026", date_order="dmy")
    assert position.time == datetime(2026, 2, 3, tzinfo=UTC)


@pytest.mark.parametrize("later_rows", ["A,1,2024-04-02", "A,5,2024-03-05\nB,6,2024-03-05"])
def test_snapshots_require_position_mode(read_positions, later_rows):
    text = f"symbol,value,date\nA,1,2024-03-04\nB,2,2024-03-04\nC,3,2024-03-04\n{later_rows}"
    with pytest.raises(VolstreamError, match="--position-mode snapshot"):
        read_positions(text)
    assert read_positions(text, position_mode="changes") == read_positions(text, position_mode="snapshot")


@pytest.mark.parametrize("later_rows", ["A,5,2024-03-05", "A,1,2024-03-05\nB,0,2024-03-05"])
def test_changes_and_complete_snapshots_need_no_position_mode(read_positions, later_rows):
    assert read_positions(f"symbol,value,date\nA,1,2024-03-04\nB,2,2024-03-04\n{later_rows}")[2].symbol == "A"
