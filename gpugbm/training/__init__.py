"""What every rank runs. `train.py` calls the two stages:

partitions  --prepare.py-->  BinnedDataset (dataset.py)  --boost.py-->  trees
"""
