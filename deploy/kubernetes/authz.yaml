# Three replicas on a PostgreSQL database that you provide. See docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: authz
data:
  authz.toml: |
    issuer = "https://auth.example.com"

    [server]
    # The CIDR range of the ingress controller's pods. The NetworkPolicy below restricts access.
    trusted_proxies = ["10.244.0.0/16"]

    [[resources]]
    url = "https://notes.example.com/mcp"
    name = "Notes"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: authz
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: authz
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: authz
    spec:
      automountServiceAccountToken: false
      # Service links would add AUTHZ_PORT and other AUTHZ_* variables to the environment.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: authz
      containers:
        - name: authz
          image: registry.example.com/authz:0.1.0
          ports:
            - name: http
              containerPort: 9000
          env:
            - name: AUTHZ_CONFIG
              value: /etc/authz/authz.toml
            - name: AUTHZ_DATABASE_FILE
              value: /run/secrets/authz/database
            - name: AUTHZ_MASTER_KEY_FILE
              value: /run/secrets/authz/master-key
            - name: AUTHZ_METRICS__TOKEN_FILE
              value: /run/secrets/authz/metrics-token
          volumeMounts:
            - name: settings
              mountPath: /etc/authz
              readOnly: true
            - name: secrets
              mountPath: /run/secrets/authz
              readOnly: true
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          lifecycle:
            # Delay SIGTERM until the ingress stops routing requests to this pod.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 768Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: settings
          configMap:
            name: authz
        - name: secrets
          secret:
            secretName: authz
            defaultMode: 0440
---
apiVersion: v1
kind: Service
metadata:
  name: authz
spec:
  selector:
    app.kubernetes.io/name: authz
  ports:
    - name: http
      port: 9000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: authz
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: authz
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: authz
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: authz
  policyTypes: [Ingress]
  ingress:
    - from:
        # The namespaces of your ingress controller and your Prometheus.
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [ingress, monitoring]}
      ports:
        - port: http
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: authz
spec:
  tls:
    - hosts: [auth.example.com]
      secretName: authz-tls
  rules:
    - host: auth.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: authz
                port:
                  name: http
