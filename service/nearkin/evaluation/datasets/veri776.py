"""VeRi-776 (Liu et al., ICME 2016)."""

from nearkin.evaluation.dataset_reader import DatasetReader


class VeRi776(DatasetReader):
    """Directories give the split. The file names are in the format of Market-1501."""

    split_directories = (("image_query", "query"), ("image_test", "gallery"), ("image_train", "unused"))
