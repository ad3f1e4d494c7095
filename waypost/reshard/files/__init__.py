"""Readers and writers for kinds of file, whichever framework wrote them. Nothing here imports torch or runs a pickle.

Reading: `folder` and `file_tensors` fetch bytes, `safetensors` and `torch_reader` parse files (the latter with
`torch_pickle` and `unpickling`), and `state_dict_reader` turns the result into `Contents`. `inputs` and `side_files`
read specs, configs and tokenizer files. Writing: `torch_writer` and `safetensors` lay out an `output`'s files.
"""
