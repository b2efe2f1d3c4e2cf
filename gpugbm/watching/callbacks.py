"""Where pickles of release 0.1.0 look for this class."""

from gpugbm.callbacks.event import CallbackEvent as CallbackEvent
