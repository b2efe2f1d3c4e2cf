"""Training on a Dask cluster: the local loop on each worker, and a client that supervises.

    client       estimators -> recovery -> team (dataset, placement) -> session
    scheduler    board: the queue of fits, their mail, and who is alive
    worker       rank -> courier (mail), transport (host or nccl) -> boosting.train

This file imports nothing, so that the scheduler and the workers load only their own modules.
"""
