# Puts an image on the edge nodes with the label region=north, 20 at a time. Name an image of your own.
apiVersion: operations.kubeedge.io/v1alpha2
kind: ImagePrePullJob
metadata:
  name: kiosk-2
spec:
  imagePrePullTemplate:
    images: [registry.example.com/kiosk:2]
    labelSelector:
      matchLabels: {region: north}
    checkItems: [disk]
    concurrency: 20
    timeoutSeconds: 1800
