# An RTSP server for duskfuse to publish to and recorders to pull from. Tested with MediaMTX 1.17.
# Nobody can log in until both passwords are set; docs/delivery.md shows how.
logLevel: warn
rtspAddress: :8554
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false

authInternalUsers:
  - user: duskfuse # MTX_AUTHINTERNALUSERS_0_PASS
    pass: sha256:unset
    permissions:
      - action: publish
  - user: recorder # MTX_AUTHINTERNALUSERS_1_PASS
    pass: sha256:unset
    permissions:
      - action: read

paths:
  all_others:
