"""The stated limits, each with its reason. Past one, the refusal comes before any work."""

# A worker numbers its rows in 32 bits, which halves the memory that partitioning moves. Offsets
# of cells are 64-bit, so rows times columns has no limit.
MAX_ROWS_PER_WORKER = 2**31 - 1

# Every rank keeps a few host arrays with an entry per column, even if the data is sparse. This
# leaves room for the widest hashed features in common use.
MAX_COLUMNS = 2**24

# Every round grows a tree for each class and keeps a score for each class and row. More distinct
# labels than this are nearly always identifiers, or the target of a regression.
MAX_CLASSES = 2**16

# With the missing value, a column's histogram then has 2^14 bins, or 256 KB for each node. This
# limit refuses nothing: a column's rarer values count as missing.
MAX_CATEGORIES = 2**14 - 1

# A tree's tables take about 150 bytes a node, and are doubled whenever a tree fills them.
MAX_LEAVES = 2**20


def check_limit(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are more than the limit of {limit:,}. {remedy}")


def check_rows_on_worker(n_rows: int) -> None:
    check_limit(n_rows, MAX_ROWS_PER_WORKER, "rows on one worker", "Spread them over more workers.")
