"""The fused operations of a decoder, implemented three times: in torch, in C and in Triton."""
