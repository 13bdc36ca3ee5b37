"""The mixers that keep a recurrent state in place of KV: Mamba-2, the gated delta rule and Kimi delta attention."""
