"""From a user's data files to instances: paths, formats, templates and the dataset reader."""
