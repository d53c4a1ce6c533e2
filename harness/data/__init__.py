"""The datasets that configs name. Checkpoints store their dotted paths, so a dataset must never move or be renamed.

The modules of this package and of `chat` build datasets from users' files. The subpackage `formats` reads and caches
those files. The subpackage `loading` turns any dataset, including a user's own, into each rank's batches.

Besides its samples, a dataset may have these attributes, all of which are optional:

    classes: The class names, in the order of their numbers.
    targets, label_range: Each sample's class number, and the lowest and highest of those numbers.
    first_label: The number of the first class, if it is not 0.
    weights: Each sample's weight, for `loader.sampler=weights`.
    vocab_size, most_positions: The size of the tokenizer's vocabulary, and the length of the longest sequence.
    tokens_per_sample: The mean number of tokens in a sample, by which a mixture weighs its sources.
    is_random: False if loading a sample draws no random numbers, so that the loader need not seed it.
    fingerprint: A text that changes when the data does. Checkpoints record it, so that a resume notices a change.
    preparation: How samples are made, such as the tokenizer or the image size. Checkpoints record it for exports.
    notes: Messages for the user. A `BlockingNote` among them stops a new run.
    collate(samples): Makes a batch.
    sample_name(index): Names a sample in the predictions file.
    decode(tokens), text_of(tokens): Turn generated tokens into text, for the log and for the predictions file.
    largest_sample(): Returns the sample for which memory is estimated.
"""
