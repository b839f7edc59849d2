DATETIME_FORMAT = "Y-m-d H:i:s"
TIME_FORMAT = "H:i:s"
