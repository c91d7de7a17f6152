# Three read-only replicas of one gallery. Bring the image, the volume claim `galleries` and the secret:
#   kubectl create secret generic nearkin --from-literal=key="$(openssl rand -hex 24)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nearkin
spec:
  replicas: 3
  selector:
    matchLabels: { app: nearkin }
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: nearkin }
    spec:
      # Otherwise the Service below sets NEARKIN_PORT to its own URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75
      containers:
        - name: nearkin
          image: registry.example.com/nearkin:0.3.0
          args: [serve, index_data/photos]
          env:
            - name: NEARKIN_READ_ONLY_KEY
              valueFrom:
                secretKeyRef: { name: nearkin, key: key }
          ports:
            - { name: http, containerPort: 8000 }
          # The CPU limit sets the number of workers. Give memory for the gallery's files, and more for each worker.
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Requests keep arriving until the Service has dropped this pod.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: galleries, mountPath: /srv/index_data, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: galleries
          persistentVolumeClaim: { claimName: galleries, readOnly: true }
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: nearkin
spec:
  selector: { app: nearkin }
  ports:
    - { port: 80, targetPort: http }
