"""Where pickles of release 0.1.0 look for this class. Recovery is in `gpugbm.cluster.recovery`."""

from gpugbm.cluster.recovery import WorkerLoss as WorkerLoss
