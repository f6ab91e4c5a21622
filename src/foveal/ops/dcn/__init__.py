"""The deformable convolution of InternImage (Wang et al., 2023), on channels-last maps."""
