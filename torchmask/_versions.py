"""The versions that torchmask is tested on. The build reads this file, so it imports nothing."""

# Each minor version of torch, with the Python that `make test-versions` runs it on.
TESTED = {
    "2.11": "3.10",
    "2.12": "3.11",
    "2.13": "3.12",
    "2.14": "3.13",
    "2.15": "3.14",
    "2.16": "3.15",
}
OLDEST_TORCH, *_, NEWEST_TORCH = TESTED
IN_WORDS = (
    f"torch {OLDEST_TORCH} to {NEWEST_TORCH} and "
    f"Python {TESTED[OLDEST_TORCH]} to {TESTED[NEWEST_TORCH]}"
)


def why_the_shim_failed(compiler_output: str, torch_version: str) -> str:
    """The compiler's first error, which its others follow from, and the likeliest cause."""
    lines = compiler_output.strip().splitlines() or ["the compiler said nothing"]
    first_error = next((each for each in lines if "error: " in each), lines[-1])
    return (
        f"torchmask's C++ shim does not compile with torch {torch_version}:\n{first_error}\n"
        f"torchmask is tested on {IN_WORDS}, and needs a compiler for C++20."
    )
