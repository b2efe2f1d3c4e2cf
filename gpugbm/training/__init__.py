"""What every rank runs. `train.py` calls the two stages, and the rest serves one or the other.

partitions  --prepare-->  BinnedDataset  --boost-->  trees

prepare.py           the first stage: reads, checks and bins the rows, by way of `gpugbm.data`
binned_shard.py      a rank's part of a `Dataset`, which is binned once for many fits
upload.py            keeps host rows on a GPU until they are binned, if it has room
fit_checks.py        checks the targets and early stopping before any work
memory.py            refuses a fit that cannot fit in memory
make_folds.py        if the job holds rows out, makes its folds and checks them
dealing.py           deals rows or groups out to folds at random
dataset.py           what passes between the stages

boost.py             the second stage: the training loop
folds.py             the rows that each fold trains on and holds out
out_of_fold.py       the held-out rows' predictions
round_grower.py      one round: the gradients, then a tree for each output
tree_grower.py       one tree: queues the kernels and the allreduces
column_shares.py     sums histograms over the ranks; with wide data, each gets a share of them
recording.py         replays recorded work, allreduces included
workspace.py         allocates the arrays that a tree is grown in
capacity.py          decides how many nodes and histograms those hold
constraints.py       monotone and interaction constraints, as arrays
count_weights.py     whether sample weights are counts, which categorical splits need to know
leaf_size.py         whether `min_samples_leaf` needs row counts
quantile_leaves.py   refits the leaves for quantile losses
eval_scores.py       adds each tree to the eval sets' raw scores
evaluation.py        the metrics of eval sets and held-out rows, and early stopping
data_digest.py       hashes the data, so that a resumed fit can recognise it
checkpoint_check.py  checks that a checkpoint came from the same custom functions
carryover.py         the cuts and raw scores that a rank keeps for the fit's next attempt
diagnosis.py         warns if a finished fit has learned nothing

observer_proxy.py    how both stages talk to the client
"""
