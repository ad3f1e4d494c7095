"""Streams: data of unknown length that can only be read in order.

A stream's shards are dealt to a fixed number of *lanes*. Each lane is read, shuffled and packed by itself, and fills a
contiguous part of every global batch, so a rank reads only the lanes in its share.

`stages` are the steps of reading a lane, each of which can go on from a small cursor. `shards` and `huggingface` turn
what users pass into stages, which read a shard in `chunks`. `lanes` says which lane fills which part of a batch,
`readers` reads lanes ahead, in loader workers or in this process, and `feed` joins the two.
"""
