"""The fused operations of a decoder, three times: in torch, in C and in Triton."""
