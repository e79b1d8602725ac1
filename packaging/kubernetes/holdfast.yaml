# Puts Holdfast's plugins on each node, adopts its running pods, and keeps `holdfast watch` running.
# docs/kubernetes.md says how to get the image onto the nodes, and what to change for k3s.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast
  # A node's old watch ends before its files are replaced, and a failure stops at one node.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      # Also on a node that is tainted, or NotReady for want of a network.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
        # SELinux keeps an ordinary container from the node's files.
        seLinuxOptions:
          type: spc_t
      initContainers:
        - name: install
          image: localhost/holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          args: [install, --to, /opt/cni/bin]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - DAC_OVERRIDE # The directory may not be root's.
                - FOWNER # Nor may the files that it keeps.
          volumeMounts:
            - name: plugins
              mountPath: /opt/cni/bin
      containers:
        - name: watch
          image: localhost/holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          # The metrics have no authentication, so only the node itself gets them.
          args: [watch, --metrics-listen, "127.0.0.1:9810"]
          env:
            # Work in the mounts of the node's first process: its journal, settings and iptables.
            - name: HOLDFAST_HOST_PID
              value: "1"
            - name: CNI_PATH
              value: /opt/cni/bin
          securityContext:
            readOnlyRootFilesystem: true
            # The runtime's default profile forbids looking at the node's processes.
            appArmorProfile:
              type: Unconfined
            capabilities:
              drop: [ALL]
              add:
                - DAC_OVERRIDE # Files that are not root's
                - NET_ADMIN # Links, routes and rules
                - NET_RAW # iptables-legacy
                - SYS_ADMIN # Entering the node's mounts and the pods' networks
                - SYS_CHROOT # Entering the node's mounts
                - SYS_PTRACE # Opening the namespaces of the node's processes
          # Ready once it has looked at every pod.
          readinessProbe:
            httpGet:
              host: 127.0.0.1
              port: 9810
              path: /metrics
            periodSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
      volumes:
        - name: plugins
          hostPath:
            path: /opt/cni/bin
            type: DirectoryOrCreate
