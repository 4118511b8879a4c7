"""What runs on a GPU node: finding, following and publishing files. Also the simulator."""
