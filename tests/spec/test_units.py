import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangusim.io import units

PARSERS = [getattr(units, name) for name in dir(units) if name.startswith("parse_")]


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (units.parse_size, ["4k", "4K", " 4 k", "4,096", "4_096", "4096.0", 4096.0, "4.096e3"], 4096),
        (units.parse_amount, ["15T", "15 t", "1.5e13", "15,000B"], 15e12),
        (units.parse_number, ["50%", "0.5x", ".5", 0.5], 0.5),
        (
            units.parse_bandwidth,
            ["400 Gb/s", "400Gbps", "400 gbps", "400 Gbit/s", "50 GB/s", "50 GBps"],
            50e9,
        ),
        (units.parse_bytes, ["64 GiB", "64gib", "65536 MiB"], 64 * 2**30),
        (units.parse_bytes, ["64 GB", "64gb", "0.064 TB"], 64e9),
        (units.parse_flops, ["376 TFLOP/s", "376 tflops", "0.376 PFLOPS"], 376e12),
        (units.parse_seconds, ["60d", "60 Days", "1440 h"], 60 * 86400),
        (units.parse_seconds, ["10 us", "10\u00b5s", "0.01 ms"], 1e-5),
        (units.parse_watts, ["700 W", "0.7kW"], 700),
    ],
)
def test_usual_spellings_mean_the_same(parse, spellings, value):
    assert [parse(text) for text in spellings] == pytest.approx([value] * len(spellings))


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (units.parse_bandwidth, "400 gb/s", "bits or bytes"),
        (units.parse_bandwidth, 400, "needs a unit"),
        (units.parse_bandwidth, "400 GB", "unknown unit"),
        (units.parse_bytes, "64G", "unknown unit"),
        (units.parse_seconds, "5m", "unknown unit"),
        (units.parse_size, 2.5, "not a whole number; use 3"),
        (units.parse_size, True, "not a number"),
        (units.parse_size, "8*4", "unknown unit"),
        (units.parse_number, "1,5", "unknown unit"),
        (units.parse_number, float("nan"), "not a number"),
        (units.parse_number, "1e999", "not a number"),
    ],
)
def test_what_is_ambiguous_is_refused(parse, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


@given(st.sampled_from(PARSERS), st.text("0123456789.,_e+- kKMGTiBbps/%dhW\u0663\n", max_size=12))
def test_any_text_gives_a_finite_number_or_a_remedy(parse, text):
    try:
        assert abs(parse(text)) < float("inf")
    except ValueError as error:
        assert "write" in str(error) or "use" in str(error)
