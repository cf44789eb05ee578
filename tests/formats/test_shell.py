"""The script reader, against bash itself where bash is installed."""

import contextlib
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pangusim.errors import InputError
from pangusim.formats.launch.layer_patterns import format_pattern, parse_pattern
from pangusim.formats.launch.shell import Script
from pangusim.formats.launch.shell_words import origins, without_unset

SCRIPTS = [
    'X=1; export Y=2  # \u6ce8\u91ca\nshow $X ${Y} ${Z:-3} ${Z:-"4"} ${X:-5} $(($X*$Y)) $((X + Y)) $[Y*4]',
    'A="\n  --a 1 \\\n  --list "10,12" \\\n  --b 2\n"\nshow $A --c=$((7/2)) $((-7/2)) $((2**10 % 1000))',
    'A=(\n --a 1 # (no)\n "--b 2"\n)\nA+=(--c "x y")\nshow ${A[@]} "${A[@]}" ${NEVER[@]} ${#A[@]} ${A[1]}',
    "L='Et*3|(tt|)*2L'; F=\"'([1]*48)'\"; show $L \"$L\" $F a\\|b 2>&1 | cat",
    'P="your data path"; V=1 show --data $P --next \\\n   3',
    'S=b; case $S in a) N=1;; b|c) N=2;; *) N=3;; esac; A="--x"; A="$A --y"; A+=" --z"; show $N $A',
    'N=4; if [ $N -gt 4 ]; then R=a; elif [[ "$N" == 4 && -z $U ]]; then R=b; else R=c; fi; show $R',
    'E=""; [ -z $E ] && A=1; [[ -n $E ]] || B=2; if ! [[ $E == x ]]; then C=3; fi; show $A $B $C',
    'go() { local n=$1; show --n $n "$@"; }\ngo 5 "a b"',
    "N=1; for i in 1 2 3; do N=$((N*2+i)); done; ((N+=1)); let M=N*2; : ${Q:=7}; show $N $M $Q ${Q:+--q $Q}",
    'C="show --a 1 \\"x y\\""; eval $C',
    "N=2\nread -r -d '' A <<EOF || true\n--a $N\n--b 3\nEOF\nshow $A",
    "N=2\nA=$(cat <<EOF\n--a $N\n--b 3\nEOF\n)\nB=$(cat <<'END'\n$N\nEND\n)\nshow $A $B",
    'declare -A P=([tp]=2 ["pp"]=4); P[ep]=8; K=pp; show ${P[tp]} ${P[$K]} ${P["ep"]} $((${P[tp]} * 3))',
    'A=(--a 1 --b 2); show "x ${A[*]} y" ${A[*]}',
    "A=1; (A=2); unset B; if ((A > 1)); then A=9; fi; show $A\nexit 0\nshow never",
    'A=2; B=3; show $A/$B "$A $B" a${A}b$B-c "${A}" \'$A\' "\\$A"',
]


def shown(text):
    return [command.words[1:] for command in Script(text, "s.sh").commands if command.words[0] == "show"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("text", SCRIPTS)
def test_words_are_what_bash_passes(text):
    prelude = 'set -f; show() { printf "%s\\n" "$@"; }\n'
    bash = [shutil.which("bash"), "-c", prelude + text]
    run = subprocess.run(bash, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}, check=True)
    [words] = shown(text)
    assert [word for word in words if without_unset(word)] == run.stdout.splitlines()


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ("TP=$1; N=$((TP*2)); show $N", "TP=$1"),
        ("N=$(wc -l < hosts); show $N", "N=$(wc -l < hosts)"),
        ("N=`nproc`; show $N", "N=`nproc`"),
        ("show $((NODES*8))", "$NODES"),
        ("N=<your size>\nshow $N", "N=<your size>"),
        ('if [ "$1" = big ]; then N=8; else N=4; fi; show $N', 'N, which follows the test [ "$1" = big ]'),
        ("case $1 in a) N=1;; *) N=2;; esac; show $N", "N, which follows case $1"),
    ],
)
def test_what_cannot_be_known_is_named(text, origin):
    assert origins(shown(text)[0][0]) == [origin]


def test_a_branch_that_exits_leaves_no_doubt():
    assert shown("N=1; if [ ! -f x ]; then N=2; exit 1; fi; show $N") == [["1"]]


def test_nothing_is_run(tmp_path):
    Script(f"touch {tmp_path}/a; X=$(touch {tmp_path}/b); eval 'touch {tmp_path}/c'", "s.sh")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A=xx\n" + "A=$A$A\n" * 40, "limit"),
        ("A=(x)\n" + "A=(${A[@]} ${A[@]})\n" * 40, "limit"),
        ("A=xx\n" + "A=$A$A\n" * 15 + "B=$A\n" * 100, "expands past the limit"),
        ("f() { f; }; f", "too deeply"),
        ('X=1\nA="--a 1\n', "s.sh:2: not valid bash"),
    ],
)
def test_runaway_scripts_are_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Script(text, "s.sh")


@settings(max_examples=300)
@given(
    st.sampled_from(SCRIPTS),
    st.integers(0, 120),
    st.integers(0, 5),
    st.text("\"'`$(){}[]\\|&;#\n=<- 9a", max_size=4),
)
def test_damaged_scripts_raise_only_input_errors(text, at, cut, extra):
    with contextlib.suppress(InputError):
        Script(text[:at] + extra + text[at + cut :], "s.sh")


def test_layer_patterns():
    assert parse_pattern("([0]*3+[1]*58)") == [0] * 3 + [1] * 58
    assert parse_pattern("[0]+2*([1,0]+[1])") == [0, 1, 0, 1, 1, 0, 1]
    assert format_pattern([False, True, True]) == "([0]*1+[1]*2)"
    for text in ("[1]*99999999", "([1]*9999)*9999", "[1]**2", "[[1]]", "[len('a')]", "[1]+1", "3"):
        with pytest.raises(ValueError, match="not a list"):
            parse_pattern(text)


@pytest.mark.parametrize("line", ["source conf/sizes.sh", '. "$(dirname "$0")/conf/sizes.sh"'])
def test_a_sourced_file_is_followed_only_below_the_scripts_folder(tmp_path, line):
    (tmp_path / "job" / "conf").mkdir(parents=True)
    (tmp_path / "job" / "conf" / "sizes.sh").write_text("TP=$((N * 2))\nreturn\nTP=1")
    (tmp_path / "outside.sh").write_text("TP=9")
    script = Script(f"N=2\n{line}\nsource ../outside.sh\nshow $TP", str(tmp_path / "job" / "run.sh"))
    assert [command.words for command in script.commands] == [["show", "4"]]
