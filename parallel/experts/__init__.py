"""Expert parallelism in the manner of MoonEP: ranks lend each other experts, so all compute equally many pairs."""

from k3train.parallel.experts.dispatcher import Dispatcher

__all__ = ["Dispatcher"]
