"""Communication between ranks: tensor-parallel sums, and the dispatch of tokens to experts."""
