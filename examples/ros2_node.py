"""A ROS 2 node that fuses two image topics of raw, unaligned frames.

    python ros2_node.py --ros-args -p rig:=rig.toml -r ir:=/boson/image_raw -r rgb:=/cam/image_raw

It needs cv_bridge and message_filters. Without an alignment in the rig, it estimates one.
"""

import message_filters
import rclpy
from cv_bridge import CvBridge
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image

from duskfuse import Pipeline

rclpy.init()
node = rclpy.create_node("duskfuse")
bridge = CvBridge()
pipeline = Pipeline(rig=node.declare_parameter("rig", "").value or None)
# A queue depth selects reliable QoS, which is compatible with every subscriber.
publisher = node.create_publisher(Image, "fused", 5)


def publish_fused_frame(thermal: Image, visible: Image) -> None:
    """Fuse one synchronized pair of messages, and publish the result."""
    stamp = visible.header.stamp
    frame = pipeline.push(
        bridge.imgmsg_to_cv2(thermal),
        bridge.imgmsg_to_cv2(visible, "bgr8"),
        stamp_ns=stamp.sec * 10**9 + stamp.nanosec,
    )
    fused = bridge.cv2_to_imgmsg(frame.fused, "bgr8")
    fused.header = visible.header
    publisher.publish(fused)


# Best-effort QoS is compatible with every publisher.
subscribers = [
    message_filters.Subscriber(node, Image, name, qos_profile=qos_profile_sensor_data)
    for name in ("ir", "rgb")
]
synchronizer = message_filters.ApproximateTimeSynchronizer(subscribers, queue_size=3, slop=0.05)
synchronizer.registerCallback(publish_fused_frame)
rclpy.spin(node)
