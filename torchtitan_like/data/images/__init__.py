"""Records with images, for a model whose tokenizer carries an `ImageProcessor`. A text run imports none of this.

sources     whether a source has images
records     where a record has them, and where they belong in its text
files       reading and decoding one
processor   what the data asks of a model; `library` answers for `transformers`' models
encoding    chats and documents to tokens, with placeholders for the images
prepare     the shard, which also says where each image is
samples     packing, and the pixels of a batch
prompt      the same for `generate`
shapes      a corpus to try it on
"""
