"""Training on several machines: the parts that know nothing of Dask.

In each rank:

    allreduce      sums arrays between ranks, by exchanges between pairs of them
    sockets        the connection between one such pair
    nccl           sums arrays between GPUs
    transport      lets the ranks agree on one of the two, and starts NCCL
    cancellation   ends a rank's waits once the client has ended the attempt
    gpus           identifies the rank's GPU, and chooses where its memory comes from

In the client:

    placement      decides which worker trains on which partition
    recovery       what happens when a worker is lost
    scaling        decides whether more workers would end a fit sooner
    waits          reports each long wait, and gives it a deadline
    events         the record of what has happened to a fit

`gpugbm.dask` starts the ranks and connects them. Training sees only `gpugbm.collective`.
"""
