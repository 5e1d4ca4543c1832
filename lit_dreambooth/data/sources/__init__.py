"""From folders, shards and URLs to an index of images and captions."""
