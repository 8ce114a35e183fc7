"""Readers of other libraries' recurrent weights, for `rnn_params`."""
