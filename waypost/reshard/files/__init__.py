"""Readers and writers for kinds of file, whichever framework wrote them. Nothing here imports torch or runs a pickle.

Reading: `folder` and `file_tensors` fetch bytes, `safetensors` and `torch_reader` parse files (the latter with
`torch_legacy`, `torch_pickle` and `unpickling`), and `sanitize` and `state_dict_reader` turn the result into
`Contents`. Writing: `state_dict_writer` builds the nested state, `torch_writer` (with `pickling`) and `safetensors` lay
it out as `segments`, and `output` lists a target's files. `inputs` and `side_files` read specs, configs and tokenizer
files.
"""
