"""Reads the files of `torch.distributed.checkpoint`, in which Megatron and formats 1 and 2 store their tensors."""
