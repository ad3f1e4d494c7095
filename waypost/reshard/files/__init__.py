"""Readers and writers for kinds of file, whichever framework wrote them. Nothing here imports torch or runs a pickle.

Reading: `folder`, `file_tensors` and `native_tensors` fetch bytes, and `filling` and `read_ahead` do so for many small
tensors at once. `safetensors` and `torch_reader` parse files (the latter with `torch_pickle` and `unpickling`), and
`state_dict_reader` turns the result into `Contents`. `inputs` and `side_files` read specs, configs and tokenizer files.
Writing: `torch_writer`, `zip_layout` and `safetensors` lay out an `output`'s files.
"""
