"""The limits on a fit's size, each with its reason. Data past one is refused before training."""

# A worker numbers its rows in 32 bits, which halves the memory that partitioning moves. Offsets
# of cells are 64-bit, so rows times columns has no limit.
MAX_ROWS_PER_WORKER = 2**31 - 1

# Every rank keeps a few host arrays with an entry per column, even if the data is sparse. This
# leaves room for the widest hashed features in common use.
MAX_COLUMNS = 2**24

# Every round grows a tree for each class and keeps a score for each class and row. More distinct
# labels than this are nearly always identifiers, or the target of a regression.
MAX_CLASSES = 2**16

# With one more for missing values, a column's histogram has 2^14 bins, or 256 KB for each node. A
# column with more categories is not refused: its rarer values count as missing.
MAX_CATEGORIES = 2**14 - 1

# The arrays in which a tree is grown take about 150 bytes a node, and double whenever it fills
# them.
MAX_LEAVES = 2**20

# Each fold keeps a raw score for every row, and grows a tree in every round. A column with more
# distinct fold numbers than this nearly always holds the ids of groups.
MAX_FOLDS = 2**8


def check_limit(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are more than the limit of {limit:,}. {remedy}")


def check_fold_count(n_folds: int) -> None:
    check_limit(n_folds, MAX_FOLDS, "folds", "To keep groups together, pass their ids as groups.")


def check_rows_on_worker(n_rows: int) -> None:
    check_limit(n_rows, MAX_ROWS_PER_WORKER, "rows on one worker", "Spread them over more workers.")
